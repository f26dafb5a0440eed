// Renders the conversation and the controls. Whatever the model or the server says goes into text nodes, and never into markup.

const WAITING = "Waiting for the first token…";

let info = null; // the server's latest answer to /info
let running = null; // {exchange, controller} of the reply that is being written

const $ = (id) => document.getElementById(id);
const element = (tag, properties) => Object.assign(document.createElement(tag), properties);
const turns = (count) => (count === 1 ? "1 turn" : `${count} turns`);
const key = () => $("key").value.trim();
const mode = () => (info?.has_chat_template === false ? "raw" : work.fields.mode);
const takesImages = () => Boolean(info?.takes_images) && mode() === "chat";

function renderHeader() {
  if (!info) return;
  const { runner, device, dtype } = info.plan, context = `${info.max_total_tokens.toLocaleString("en")}-token context`;
  $("model").textContent = work.fields.adapter ? `${work.fields.adapter}, an adapter on ${info.model_id}` : info.model_id;
  $("facts").textContent = [runner, device, dtype, context].filter(Boolean).join(" · ");
}

/** Lists the adapters. A chosen adapter stays listed after it is unloaded, so the base never answers for it unnoticed. */
function renderAdapters() {
  const names = [...new Set(["", ...Object.keys(info?.adapters ?? {}), work.fields.adapter])];
  $("adapter-field").hidden = names.length === 1;
  $("adapter").replaceChildren(...names.map((name) => new Option(name || "None", name)));
}

function renderControls() {
  const raw = mode() === "raw", begun = raw && conversations.raw.length > 0, removal = work.removals[mode()].at(-1);
  $("send").textContent = running ? "Stop" : begun ? "Continue" : "Send";
  $("message").placeholder = begun ? "Enter goes on from the text above, with whatever you add here." : "Enter sends. Shift+Enter adds a line.";
  $("system-field").hidden = raw;
  $("grammar-field").hidden = !(work.fields.format in work.grammars);
  $("mode").disabled = info?.has_chat_template === false;
  $("no-template").hidden = !$("mode").disabled;
  $("attach").hidden = !takesImages();
  $("attached").replaceChildren(...(raw ? [] : work.attached.map(renderAttached)));
  $("removed").hidden = !removal;
  $("removed-text").textContent = removal ? `Removed ${turns(removal.length)}.` : "";
}

function renderImage({ name, url }, ifLost) {
  if (url) return element("img", { src: url, alt: name });
  return element("span", { className: "lost", textContent: `${name} was not kept${ifLost}` });
}

function renderAttached(image) {
  const button = element("button", { type: "button", title: `Remove ${image.name}` });
  button.append(renderImage(image, ". Attach it again, or click here to go on without it."));
  return button;
}

function renderExchange(exchange, index, all) {
  const shown = $("exchange").content.firstElementChild.cloneNode(true);
  fillExchange(shown, exchange);
  shown.dataset.id = exchange.id;
  shown.classList.toggle("handover", Boolean(all[index + 1]?.author) && all[index + 1].author !== exchange.author);
  shown.querySelector(".images").append(...exchange.images.map((image) => renderImage(image, ", and is no longer sent.")));
  shown.querySelector(".drop").disabled = exchange === running?.exchange;
  return shown;
}

function fillExchange(shown, exchange) {
  const { user, author = "", reasoning, content } = exchange;
  const note = exchange !== running?.exchange ? exchange.note : content || reasoning ? "" : WAITING;
  for (const [name, text] of Object.entries({ user, author, reasoning, content, note })) shown.querySelector(`.${name}`).textContent = text;
}

/** Shows how far the running reply has come, and scrolls with it unless the user has scrolled away. */
function renderProgress() {
  const chat = $("chat"), shown = chat.children[conversations[mode()].indexOf(running.exchange)];
  if (!shown) return;
  const following = chat.scrollHeight - chat.scrollTop - chat.clientHeight < 80;
  fillExchange(shown, running.exchange);
  if (following) chat.scrollTop = chat.scrollHeight;
}

function render() {
  renderHeader();
  renderAdapters();
  const fields = { ...work.fields, mode: mode(), grammar: work.grammars[work.fields.format] ?? "" };
  for (const [id, value] of Object.entries(fields)) if ($(id).value !== value) $(id).value = value;
  $("chat").className = mode();
  $("chat").replaceChildren(...conversations[mode()].map(renderExchange));
  renderControls();
}

/** Shows an error until the user's next action. The server's current state is shown on a separate line. */
function showError(message) {
  $("error").textContent = message;
  $("make-room").hidden = true;
}

function save() {
  saveTab(key());
  $("unsaved").hidden = isStored.tab && isStored.conversations;
}

/** Applies a change to the latest conversations, and then stores and shows the result. */
function changeConversations(change) {
  loadConversations(running?.exchange);
  change();
  saveConversations();
  save();
  render();
}
