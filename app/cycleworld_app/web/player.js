// The player keeps the clock and asks the server for each chunk shortly before it is due. A paused,
// hidden or closed tab stops asking, and the controls always act on the very next chunk.
// A chunk arrives as one JPEG, its pictures stacked from top to bottom.
const $ = (selector) => element.querySelector(selector);
const canvas = $("canvas"), scrubber = $("input");
const bitmaps = new Map();
let video = null, chunks = [], head = 0, playing = false;
let askedAt = null, notBefore = 0, lead = 0.45, lastTick = 0, drawn = null;

const pictures = () => (chunks.length ? chunks.at(-1).first + chunks.at(-1).count : 0);
const make = (tag, fields) => Object.assign(document.createElement(tag), fields);

function receive(message) {
  if (!message || (video && message.serial < video.serial)) return;
  if (askedAt !== null && message.chunks.length === 1) {
    lead = Math.min(3, Math.max(0.45, 0.9 * lead, (performance.now() - askedAt) / 600));
  }
  askedAt = null;
  notBefore = message.state === "waiting" ? performance.now() + 700 : 0;
  const halted = ["stopped", "done"].includes(message.state);
  if (halted && message.id && (message.id !== video?.id || message.state !== video.state)) trigger("halt");
  if (!video || message.id !== video.id) {
    chunks = chunks.slice(0, message.keep);
    head = chunks.length ? chunks.at(-1).first : 0;
    playing = message.id > 0;
    drawn = null;
  } else if (video.state === "stopped" && message.state === "live") {
    playing = true;
  } else if (video.state !== "stopped" && message.state === "stopped") {
    playing = false;
  }
  for (const chunk of message.chunks.filter((c, i, all) => c.index >= chunks.length && all[0].index <= chunks.length)) {
    const bytes = Uint8Array.from(atob(chunk.jpeg), (c) => c.charCodeAt(0));
    chunks.push({ ...chunk, jpeg: new Blob([bytes], { type: "image/jpeg" }), first: pictures() });
  }
  video = { ...message, chunks: null };
  $(".big").hidden = video.id > 0;
  $(".note").textContent = video.note;
  $(".labels").replaceChildren(...video.labels.map((textContent) => make("span", { textContent })));
  $(".strip").replaceChildren(
    ...video.segments.map(([seconds, title]) => make("i", { title, style: `flex: ${seconds}` })),
  );
  ask();
}

function ask() {
  const now = performance.now();
  if (!video || !video.id || now < notBefore || (askedAt !== null && now - askedAt < 15000)) return;
  const due = playing && ["live", "waiting"].includes(video.state) && pictures() - head < lead * video.fps;
  if (chunks.length < video.made || due) {
    askedAt = now;
    trigger("pull", { id: video.id, have: chunks.length });
  }
}

function bitmap(chunk) {
  if (chunk && !bitmaps.has(chunk)) {
    bitmaps.set(chunk, null);
    createImageBitmap(chunk.jpeg).then((image) => bitmaps.has(chunk) && bitmaps.set(chunk, image));
    if (bitmaps.size > 4) bitmaps.delete(bitmaps.keys().next().value);
  }
  return bitmaps.get(chunk);
}

function draw() {
  const n = Math.floor(head), chunk = chunks.findLast((c) => c.first <= n), image = bitmap(chunk);
  bitmap(chunk && chunks[chunk.index + 1]);
  if (!image || drawn === n) return;
  const height = image.height / chunk.count;
  if (canvas.width !== image.width || canvas.height !== height) Object.assign(canvas, { width: image.width, height });
  canvas.getContext("2d").drawImage(image, 0, (chunk.first - n) * height);
  drawn = canvas.dataset.picture = n;
  canvas.dataset.chunk = chunk.index;
  $(".caption").textContent = chunk.text;
  $(".clock").textContent = `${(n / video.fps).toFixed(1)} s · chunk ${chunk.index}`;
}

function tick(now) {
  if (video) {
    if (playing) head = Math.max(0, Math.min(head + (Math.min(now - lastTick, 250) * video.fps) / 1000, pictures() - 0.01));
    if (video.state === "done" && chunks.length >= video.made && head > pictures() - 0.02) playing = false;
    scrubber.max = Math.max(pictures(), video.pictures) - 1;
    scrubber.value = Math.floor(head);
    $(".toggle").classList.toggle("playing", playing);
    draw();
    ask();
  }
  lastTick = now;
  requestAnimationFrame(tick);
}

$(".big").onclick = () => trigger("begin");
$(".rewind").onclick = () => (head = 0);
$(".toggle").onclick = () => {
  if (!video.id) return trigger("begin");
  if (!playing && video.state === "stopped") trigger("resume");
  if (!playing && video.state === "done" && head > pictures() - 1) head = 0;
  playing = !playing;
};
scrubber.oninput = () => (head = Math.max(0, Math.min(scrubber.value, pictures() - 1)));
watch("value", () => receive(props.value));
receive(props.value);
requestAnimationFrame(tick);
