// A pad for a dark sketch on a light ground. Each stroke sends the whole picture.
const canvas = element.querySelector("canvas"), pen = canvas.getContext("2d");
const eraser = element.querySelector(".eraser");
let last = null;

function clear() {
  pen.fillStyle = "#fff";
  pen.fillRect(0, 0, canvas.width, canvas.height);
}

function drawTo(event) {
  const scale = canvas.width / canvas.clientWidth, point = [event.offsetX * scale, event.offsetY * scale];
  Object.assign(pen, { lineWidth: 30, lineCap: "round", strokeStyle: eraser.ariaPressed === "true" ? "#fff" : "#111" });
  pen.beginPath();
  pen.moveTo(...(last ?? point));
  pen.lineTo(...point);
  pen.stroke();
  last = point;
}

canvas.onpointerdown = (event) => {
  canvas.setPointerCapture(event.pointerId);
  drawTo(event);
};
canvas.onpointermove = (event) => last && drawTo(event);
canvas.onlostpointercapture = () => {
  last = null;
  sessionStorage["cycleworld.sketch"] = canvas.toDataURL();
  trigger("drawn", { png: canvas.toDataURL().split(",")[1] });
};
eraser.onclick = () => (eraser.ariaPressed = String(eraser.ariaPressed !== "true"));
element.querySelector(".clear").onclick = () => {
  clear();
  sessionStorage.removeItem("cycleworld.sketch");
  trigger("cleared");
};

clear();
if (sessionStorage["cycleworld.sketch"]) {
  const earlier = Object.assign(new Image(), { src: sessionStorage["cycleworld.sketch"] });
  earlier.onload = () => pen.drawImage(earlier, 0, 0);
}
