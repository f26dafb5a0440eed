// Connects the page's controls to their actions, and starts it.

const DOUBLE_CLICK_MS = 500;
const KEY_PAUSE_MS = 600;

let lastSubmit = -Infinity;

function editConversation(change) {
  showError("");
  changeConversations(change);
}

function catchUp() {
  if (loadConversations(running?.exchange)) render();
}

// The second click of a double click would land on whatever the first put there: Stop, Undo or the next turn's Drop.
document.addEventListener("click", (event) => {
  if (event.detail < 2 || !event.target.closest("button")) return;
  event.preventDefault();
  event.stopPropagation();
}, { capture: true });

for (const name in work.fields) {
  $(name).oninput = $(name).onchange = () => {
    if (work.fields[name] === $(name).value) return;
    work.fields[name] = $(name).value;
    $("make-room").hidden = true; // its count of turns to drop is now out of date
    if (name === "mode") showError("");
    if ($(name) instanceof HTMLSelectElement) render();
    save();
  };
}
$("grammar").oninput = $("grammar").onchange = () => {
  work.grammars[work.fields.format] = $("grammar").value;
  save();
};
$("key").oninput = () => {
  connectAfter(KEY_PAUSE_MS);
  save();
};
$("key").onchange = connect;

$("message").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  send();
};
$("form").onsubmit = (event) => {
  event.preventDefault();
  const again = event.timeStamp - lastSubmit < DOUBLE_CLICK_MS; // not every browser counts a double tap as a double click
  lastSubmit = event.timeStamp;
  if (!again) running ? running.controller.abort() : send();
};

$("attach").onclick = () => $("files").click();
$("files").onchange = () => {
  attach([...$("files").files]);
  $("files").value = "";
};
$("message").onpaste = (event) => {
  const { files, types } = event.clipboardData, images = [...files].filter(({ type }) => type.startsWith("image/"));
  // Office programs copy an image of the text along with it.
  if (!takesImages() || !images.length || (types.includes("text/html") && types.includes("text/plain"))) return;
  event.preventDefault();
  attach(images);
};
$("attached").onclick = ({ target }) => {
  const index = [...$("attached").children].indexOf(target.closest("button"));
  if (index < 0) return;
  showError("");
  detach(work.attached[index]);
};

$("chat").onclick = ({ target }) => {
  if (target.matches(".drop")) editConversation(() => remove(mode(), [target.closest(".exchange").dataset.id]));
};
$("clear").onclick = () => {
  if (conversations[mode()].includes(running?.exchange)) running.controller.abort();
  editConversation(() => remove(mode(), conversations[mode()].map(({ id }) => id)));
};
$("undo").onclick = () => editConversation(() => undoRemoval(mode()));
$("copy").onclick = copyCommand;

window.onstorage = catchUp;
document.onvisibilitychange = () => document.hidden || connect();
window.onpagehide = () => {
  if (running) changeConversations(() => {}); // stores the reply as far as it came
};
window.onpageshow = () => {
  catchUp();
  setTimeout(render); // after Back, the browser restores the fields' old values once this script has run
};

$("key").value = restore();
$("key-field").hidden = !key();
render();
renderInspector();
$("chat").scrollTop = $("chat").scrollHeight;
connect();
