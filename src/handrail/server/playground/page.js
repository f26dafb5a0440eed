// Shows the work and acts on it. Whatever the model or the server says goes into text nodes, and never into markup.

const POLL_MS = 2500;
const DOUBLE_CLICK_MS = 500;
const WAITING = "Waiting for the first token…";

const $ = (id) => document.getElementById(id);
const key = () => $("key").value.trim();
const mode = () => (info?.has_chat_template === false ? "raw" : work.fields.mode);
const takesImages = () => Boolean(info?.takes_images) && mode() === "chat";

let info = null; // the server's latest account of its model
let adapters = []; // their names
let running = null; // {exchange, controller} of the reply that is being written
let connections = 0; // counts calls of `connect`, so that a late answer cannot undo a newer one
let timer;
let lastClick = -Infinity;

// Showing

function renderControls() {
  const raw = mode() === "raw", begun = raw && work.exchanges.raw.length > 0;
  $("send").textContent = running ? "Stop" : begun ? "Continue" : "Send";
  $("message").placeholder = begun ? "Enter goes on from the text above, with whatever you add here." : "Enter sends. Shift+Enter adds a line.";
  $("system-field").hidden = raw;
  $("grammar-field").hidden = !(work.fields.format in work.grammars);
  $("mode").disabled = info?.has_chat_template === false;
  $("no-template").hidden = !$("mode").disabled;
  $("attach").hidden = !takesImages();
  $("attached").replaceChildren(...(raw ? [] : attached.map(renderAttached)));
}

/** One that was chosen stays when the server drops it, so that the base never answers in its place unnoticed. */
function renderAdapters() {
  const names = [...new Set(["", ...adapters, work.fields.adapter])];
  $("adapter-field").hidden = names.length === 1;
  if (names.join("\n") === [...$("adapter").options].map(({ value }) => value).join("\n")) return;
  $("adapter").replaceChildren(...names.map((name) => new Option(name || "None", name, false, name === work.fields.adapter)));
}

function renderImage({ name, url }) {
  if (url) return Object.assign(new Image(), { src: url, alt: name });
  return Object.assign(document.createElement("span"), { className: "lost", textContent: `${name} was not kept, and is no longer sent.` });
}

function renderAttached(image) {
  const button = Object.assign(document.createElement("button"), { type: "button", title: `Remove ${image.name}` });
  button.append(renderImage(image));
  button.onclick = () => {
    attached.splice(attached.indexOf(image), 1);
    renderControls();
  };
  return button;
}

function renderExchange(exchange) {
  const element = $("exchange").content.firstElementChild.cloneNode(true);
  fillExchange(element, exchange);
  element.querySelector(".images").append(...(exchange.images ?? []).map(renderImage));
  element.querySelector(".drop").disabled = exchange === running?.exchange;
  element.querySelector(".drop").onclick = () => drop(exchange);
  return element;
}

function fillExchange(element, exchange) {
  const note = exchange !== running?.exchange ? exchange.note : exchange.content || exchange.reasoning ? "" : WAITING;
  const { user, reasoning, content } = exchange;
  for (const [name, text] of Object.entries({ user, reasoning, content, note })) element.querySelector(`.${name}`).textContent = text;
}

function render() {
  renderAdapters();
  const fields = { ...work.fields, mode: mode(), grammar: work.grammars[work.fields.format] ?? "", message: work.drafts[mode()] };
  for (const [id, value] of Object.entries(fields)) if ($(id).value !== value) $(id).value = value;
  $("chat").className = mode();
  $("chat").replaceChildren(...work.exchanges[mode()].map(renderExchange));
  renderControls();
}

function changed() {
  render();
  save(key());
}

function clearError() {
  $("error").textContent = "";
  $("make-room").hidden = true;
}

function showFailure({ kind, message }) {
  if (kind === "key") {
    $("key-field").hidden = false;
    $("key-error").textContent = message;
    $("status").textContent = "The server needs its API key.";
  } else if (kind === "unavailable") {
    $("status").textContent = message;
  } else if (kind === "too_long") {
    const earlier = work.exchanges[mode()].length > 0, limit = info ? `${info.max_input_tokens.toLocaleString("en")} tokens` : "less";
    $("error").textContent = `This is too long: the model takes ${limit}. ${earlier ? "Drop a turn, or shorten" : "Shorten"} the message.`;
    $("make-room").hidden = !earlier;
  } else {
    $("error").textContent = message;
  }
}

function inspect(path, body, images) {
  const curl = ($("curl").textContent = curlCommand(path, key(), body, images));
  $("copy").textContent = "Copy";
  for (const id of ["speed", "first", "counts"]) $(id).textContent = "–";
  $("prompt").textContent = "";
  call("chat_tokenize", key(), body.messages ? body : { inputs: body.prompt })
    .then((reply) => reply.json())
    .then(({ templated_text }) => {
      if ($("curl").textContent !== curl) return;
      $("prompt").textContent = templated_text;
      $("prompt").scrollTop = $("prompt").scrollHeight;
    })
    .catch(() => {}); // the request itself fails too, and says why
}

// The server

/** Asks again and again while the page is in view, so that the header and the status follow the server. */
async function connect() {
  const mine = ++connections;
  clearTimeout(timer);
  try {
    const found = await (await call("info", key())).json();
    const { data: models } = await (await call("v1/models", key())).json();
    await call("health", key());
    if (mine !== connections) return;
    const before = info;
    info = found;
    adapters = models.filter(({ parent }) => parent).map(({ id }) => id);
    renderAdapters();
    const { runner, device, dtype } = info.plan, context = `${info.max_total_tokens.toLocaleString("en")}-token context`;
    $("model").textContent = info.model_id;
    $("facts").textContent = [runner, device, dtype, context].filter(Boolean).join(" · ");
    $("status").textContent = $("key-error").textContent = "";
    if (info.has_chat_template !== before?.has_chat_template || info.takes_images !== before.takes_images) render();
  } catch (failure) {
    if (mine !== connections) return;
    if (!info) $("model").textContent = "";
    if (failure.kind === "key") return showFailure(failure); // asking again would only fill the server's log
    showFailure({ kind: "unavailable", message: failure.message });
  }
  if (!document.hidden) timer = setTimeout(connect, POLL_MS);
}

async function stream(path, body, exchange) {
  const chat = $("chat"), began = performance.now();
  const streamed = { ...body, stream: true, stream_options: { include_usage: true } };
  let first, note = "";
  for await (const { choices: [choice], usage } of events(await call(path, key(), streamed, running.controller.signal))) {
    exchange.reasoning += choice?.delta?.reasoning_content ?? "";
    exchange.content += choice?.delta?.content ?? choice?.text ?? "";
    if (choice?.finish_reason === "length") note = "Cut off by the token limit.";
    if (!first && (exchange.reasoning || exchange.content)) {
      first = performance.now();
      $("first").textContent = `${Math.round(first - began)} ms`;
    }
    if (usage) {
      const speed = (usage.completion_tokens - 1) / ((performance.now() - first) / 1000);
      if (speed > 0 && Number.isFinite(speed)) $("speed").textContent = speed.toFixed(speed < 10 ? 1 : 0);
      $("counts").textContent = `${usage.prompt_tokens}, ${usage.completion_tokens}`;
    }
    if (work.exchanges[mode()].at(-1) === exchange) {
      const following = chat.scrollHeight - chat.scrollTop - chat.clientHeight < 80;
      fillExchange(chat.lastElementChild, exchange);
      if (following) chat.scrollTop = chat.scrollHeight;
    }
  }
  return note || (exchange.content ? "" : "The model ended its reply without any text.");
}

// Actions

async function send() {
  const sentIn = mode(), text = work.drafts[sentIn], exchanges = work.exchanges[sentIn];
  const images = sentIn === "chat" ? [...attached] : [];
  if (running || !(text.trim() || images.length || (sentIn === "raw" && exchanges.length))) return;
  clearError();
  // This note is the one that is saved if the page is left in mid-answer.
  const exchange = { user: text, images, reasoning: "", content: "", note: "The page was left before the reply was finished." };
  try {
    const [path, body, allImages] = requestFor(sentIn, text);
    running = { exchange, controller: new AbortController() };
    exchanges.push(exchange);
    work.drafts[sentIn] = "";
    attached.splice(0, images.length);
    changed();
    $("chat").scrollTop = $("chat").scrollHeight;
    inspect(path, body, allImages);
    exchange.note = await stream(path, body, exchange);
  } catch (failure) {
    const stopped = failure.name === "AbortError";
    if (exchange.content || exchange.reasoning) {
      exchange.note = stopped ? "Stopped." : failure.message;
    } else {
      if (exchanges.includes(exchange)) {
        exchanges.pop();
        work.drafts[sentIn] = [text, work.drafts[sentIn]].filter(Boolean).join("\n");
        attached.unshift(...images);
      }
      if (!stopped) showFailure(failure);
    }
  }
  running = null;
  changed();
  connect();
}

/** A file goes as it is, so that the server sees what any other client would send. */
async function attach(files) {
  clearError();
  for (const file of files) {
    const reader = new FileReader();
    await new Promise((resolve) => Object.assign(reader, { onloadend: resolve }).readAsDataURL(file));
    if (reader.error) $("error").textContent = `${file.name} cannot be read.`;
    else attached.push({ name: file.name, url: reader.result });
  }
  renderControls();
}

function drop(exchange) {
  const exchanges = work.exchanges[mode()];
  exchanges.splice(exchanges.indexOf(exchange), 1);
  clearError();
  changed();
}

for (const name in work.fields) {
  $(name).oninput = $(name).onchange = () => {
    if (work.fields[name] === $(name).value) return;
    work.fields[name] = $(name).value;
    if (name === "mode") clearError();
    changed();
  };
}
$("grammar").oninput = $("grammar").onchange = () => {
  work.grammars[work.fields.format] = $("grammar").value;
  save(key());
};
$("message").oninput = $("message").onchange = () => {
  work.drafts[mode()] = $("message").value;
  save(key());
};
$("message").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  send();
};
$("attach").onclick = () => $("files").click();
$("files").onchange = () => {
  attach([...$("files").files]);
  $("files").value = "";
};
$("message").onpaste = (event) => {
  const { files, types } = event.clipboardData, images = [...files].filter(({ type }) => type.startsWith("image/"));
  // Office programs copy a picture of the text along with it.
  if (!takesImages() || !images.length || (types.includes("text/html") && types.includes("text/plain"))) return;
  event.preventDefault();
  attach(images);
};
$("form").onsubmit = (event) => {
  event.preventDefault();
  const again = event.timeStamp - lastClick < DOUBLE_CLICK_MS; // the second click would land on Stop
  lastClick = event.timeStamp;
  if (!again) running ? running.controller.abort() : send();
};
$("send").onclick = (event) => {
  if (event.detail > 1) event.preventDefault(); // a double click that the system allows to be slower
};
$("clear").onclick = () => {
  if (work.exchanges[mode()].includes(running?.exchange)) running.controller.abort();
  work.exchanges[mode()].length = 0;
  clearError();
  changed();
};
$("make-room").onclick = () => {
  drop(work.exchanges[mode()][0]);
  send();
};
$("key").oninput = () => {
  clearTimeout(timer);
  timer = setTimeout(connect, 600);
  save(key());
};
$("key").onchange = connect;
$("copy").onclick = async () => {
  getSelection().selectAllChildren($("curl"));
  // The clipboard is closed to pages served over plain HTTP from another machine.
  const copied = await navigator.clipboard?.writeText($("curl").textContent).then(() => true, () => false);
  $("copy").textContent = copied ? "Copied" : "Selected";
};
document.onvisibilitychange = () => document.hidden || connect();
window.onpagehide = () => {
  if (running) save(key());
};
// After Back, the browser puts its own memory of the fields into them, once this script has run.
window.onpageshow = () => setTimeout(render);

$("key").value = restore();
$("key-field").hidden = !key();
render();
$("chat").scrollTop = $("chat").scrollHeight;
connect();
