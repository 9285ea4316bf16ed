// The player keeps the clock and asks the server for each chunk shortly before it is due. A paused,
// hidden or closed tab stops asking, and the controls always act on the very next chunk.
const $ = (selector) => element.querySelector(selector);
const canvas = $("canvas"), scrubber = $("input");
const make = (tag, fields) => Object.assign(document.createElement(tag), fields);
const KEPT_CHUNKS = 200, KEPT_BITMAPS = 4, RETRY_MS = 15000, SIGN_OF_LIFE_MS = 300000;

// Where the viewer is. `head` counts pictures, and `cue` names the server's last order that was obeyed.
const place = JSON.parse(sessionStorage["cycleworld.place"] ?? '{"id": "", "head": 0, "playing": false}');
const chunks = new Map(), bitmaps = new Map();
let video = null, askedAt = null, notBefore = 0, lead = 0.45, lastTick = 0, drawn = null, restedAt = null;

// The first chunk may be shorter than the others.
const firstPicture = (index) => (index > 0 ? video.first + (index - 1) * video.each : 0);
const chunkAt = (picture) => (picture < video.first ? 0 : 1 + Math.floor((picture - video.first) / video.each));
const madePictures = () => firstPicture(video.made);
const atEnd = () => place.head > madePictures() - 1;

function keep(map, key, value, most) {
  map.set(key, value);
  if (map.size > most) map.delete(map.keys().next().value);
}

function receive(message) {
  if (!message || message.serial < video?.serial) return;
  if (askedAt !== null && message.made > video.made) {
    lead = Math.min(3, Math.max(0.45, 0.9 * lead, (performance.now() - askedAt) / 600));
  }
  askedAt = null;
  notBefore = message.waiting ? performance.now() + 700 : 0;
  if (message.id !== video?.id || !message.id) {
    chunks.clear();
    drawn = null;
  }
  video = { first: 1, each: 1, made: 1, labels: [], segments: [], ...message, chunks: null };
  for (const chunk of message.chunks) {
    const bytes = Uint8Array.from(atob(chunk.jpeg), (c) => c.charCodeAt(0));
    keep(chunks, chunk.index, { ...chunk, jpeg: new Blob([bytes], { type: "image/jpeg" }) }, KEPT_CHUNKS);
  }
  if (video.id) obey(video.cue);
  $(".big").hidden = Boolean(video.id);
  $(".heading").textContent = video.heading;
  const isLost = place.id && !video.id && video.serial;
  $(".note").textContent = isLost ? "The server no longer has your videos. Your settings are kept." : (video.note ?? "");
  $(".labels").replaceChildren(...video.labels.map((text) => make("span", { textContent: text, title: text })));
  $(".strip").replaceChildren(...video.segments.map(([count, title]) => make("i", { title, style: `flex: ${count}` })));
  ask();
}

function obey(cue) {
  if (place.id !== video.id) Object.assign(place, { id: video.id, head: 0 });
  if (place.cue === cue.id) return;
  Object.assign(place, { cue: cue.id, playing: cue.play, head: Math.max(cue.picture ?? place.head, cue.atLeast) });
}

function ask() {
  const now = performance.now();
  if (!video.id || now < notBefore || (askedAt !== null && now - askedAt < RETRY_MS)) return;
  let chunk = chunkAt(place.head);
  while (chunks.has(chunk)) chunk += 1;
  const secondsLeft = (firstPicture(chunk) - place.head) / video.fps;
  if (chunk < video.made ? secondsLeft < 2 : place.playing && video.running && secondsLeft < lead) {
    askedAt = now;
    trigger("pull", { id: video.id, chunk });
  }
}

function bitmap(chunk) {
  if (chunk && !bitmaps.has(chunk)) {
    keep(bitmaps, chunk, null, KEPT_BITMAPS);
    createImageBitmap(chunk.jpeg).then((image) => bitmaps.has(chunk) && bitmaps.set(chunk, image));
  }
  return bitmaps.get(chunk);
}

// A chunk is one JPEG, its pictures stacked from top to bottom.
function draw(n) {
  const index = chunkAt(n), chunk = chunks.get(index), image = bitmap(chunk);
  bitmap(chunks.get(index + 1));
  if (!image || drawn === n) return;
  const height = image.height / chunk.count;
  if (canvas.width !== image.width || canvas.height !== height) Object.assign(canvas, { width: image.width, height });
  canvas.getContext("2d").drawImage(image, 0, (firstPicture(index) - n) * height);
  drawn = n;
  Object.assign(canvas.dataset, { video: video.id, picture: n, chunk: index });
  $(".caption").textContent = chunk.text;
  const seconds = (pictures) => (pictures / video.fps).toFixed(1);
  const clock = `${seconds(n && n + 1)} of ${seconds(firstPicture(video.length))} s · chunk ${index}`;
  $(".clock").textContent = video.id ? clock : "";
}

function advance(elapsed) {
  if (place.playing && chunks.has(chunkAt(place.head))) {
    place.head = Math.min(place.head + (Math.min(elapsed, 250) * video.fps) / 1000, madePictures() - 0.01);
  }
  if (!video.running && atEnd()) place.playing = false;
  if (!place.playing && !video.scored && restedAt !== `${video.id} ${video.made}`) {
    restedAt = `${video.id} ${video.made}`;
    trigger("rest");
  }
  scrubber.max = firstPicture(video.length) - 1;
  scrubber.value = Math.floor(place.head);
}

function tick(now) {
  if (video?.id) advance(now - lastTick);
  if (video) {
    $(".toggle").classList.toggle("playing", Boolean(video.id) && place.playing);
    draw(video.id ? Math.floor(place.head) : 0);
    ask();
  }
  lastTick = now;
  requestAnimationFrame(tick);
}

$(".big").onclick = () => trigger("begin");
$(".rewind").onclick = () => (place.head = 0);
$(".toggle").onclick = () => {
  if (!video.id) return trigger("begin");
  if (place.playing || video.running) return void (place.playing = !place.playing);
  trigger("resume", { atEnd: atEnd() }); // Only the server knows whether there is more to make.
};
scrubber.oninput = () => (place.head = Math.max(0, Math.min(scrubber.value, madePictures() - 0.01)));
// After a short drop of the connection, the server would take a paused page for a closed one.
setInterval(() => video?.id && !place.playing && trigger("rest"), SIGN_OF_LIFE_MS);
addEventListener("pagehide", () => (sessionStorage["cycleworld.place"] = JSON.stringify(place)));
watch("value", () => receive(props.value));
receive(props.value);
requestAnimationFrame(tick);
