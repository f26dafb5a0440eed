// Follows the server: which model it serves, whether it is ready, and whether it takes the key.

const POLL_MS = 2500;

let connections = 0; // counts calls of `connect`, so that a late answer cannot undo a newer one
let timer;

function connectAfter(milliseconds) {
  clearTimeout(timer);
  timer = setTimeout(connect, milliseconds);
}

function showStatus(failure) {
  const needsKey = failure?.kind === "key";
  if (needsKey) $("key-field").hidden = false;
  $("key-error").textContent = needsKey ? failure.message : "";
  $("status").textContent = needsKey ? "The server needs its API key." : (failure?.message ?? "");
  if (!info) $("model").textContent = "";
}

/** Polls the server while the page is in view, so that the header and the status follow the server. */
async function connect() {
  const mine = ++connections;
  clearTimeout(timer);
  try {
    const found = await (await call("info", key())).json();
    await call("health", key());
    if (mine !== connections) return;
    const isNew = JSON.stringify(found) !== JSON.stringify(info);
    info = found;
    if (isNew) render();
    showStatus(null);
  } catch (failure) {
    if (mine !== connections) return;
    showStatus(failure);
    if (failure.kind === "key") return; // asking again would only fill the server's log
  }
  if (!document.hidden) connectAfter(POLL_MS);
}
