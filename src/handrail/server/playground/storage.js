// Keeps the work in the browser. Each exchange is an item of its own, and a tab writes only those that it has changed.
// So no tab can overwrite what another has added, even at the same moment.

const PREFIX = `handrail ${location.pathname}`;
const [EXCHANGE, TAB, KEY] = ["exchange ", "tab", "key"].map((name) => `${PREFIX} ${name}`);

const lastSeen = new Map(); // the text of each exchange's item, as this tab last read or wrote it
const isStored = { tab: true, conversations: true };

/** Returns an action's result, or undefined if storage is forbidden, full or damaged. The page works without storage. */
function attempt(action) {
  try {
    return action();
  } catch {
    return undefined;
  }
}

const withoutUrls = (value) => JSON.stringify(value, (name, item) => (name === "url" ? undefined : item));

/** Applies other tabs' changes, and returns whether there were any. `writing` is this tab's unfinished exchange. */
function loadConversations(writing) {
  const stored = new Map(attempt(() => Object.entries(localStorage).filter(([name]) => name.startsWith(EXCHANGE))));
  const changed = [...new Set([...stored.keys(), ...lastSeen.keys()])].filter((name) => stored.get(name) !== lastSeen.get(name));
  for (const name of changed) {
    const [mode, id] = name.slice(EXCHANGE.length).split(" "), exchange = attempt(() => JSON.parse(stored.get(name)));
    const [own] = takeOut(mode, [id]); // its images may still have their URLs
    if (exchange) insert(mode, id === writing?.id ? writing : { ...exchange, images: (own ?? exchange).images });
    if (stored.has(name)) lastSeen.set(name, stored.get(name));
    else lastSeen.delete(name);
  }
  return changed.length > 0;
}

function saveConversations() {
  const items = new Map(
    Object.entries(conversations).flatMap(([mode, all]) => all.map((each) => [`${EXCHANGE}${mode} ${each.id}`, withoutUrls(each)])),
  );
  isStored.conversations = attempt(() => {
    for (const name of [...lastSeen.keys()].filter((name) => !items.has(name))) {
      localStorage.removeItem(name);
      lastSeen.delete(name);
    }
    for (const [name, text] of [...items].filter(([name, text]) => text !== lastSeen.get(name))) {
      localStorage.setItem(name, text);
      lastSeen.set(name, text);
    }
    return true;
  });
}

/** Stores the work. A new tab starts from the latest fields, but the key, removed turns and last request stay in their tab. */
function saveTab(key) {
  const { fields, grammars, attached } = work;
  isStored.tab = attempt(() => {
    sessionStorage.setItem(KEY, key);
    sessionStorage.setItem(TAB, withoutUrls(work));
    localStorage.setItem(TAB, withoutUrls({ fields, grammars, attached }));
    return true;
  });
}

/** Reads all that is stored, and returns the API key. */
function restore() {
  const key = attempt(() => sessionStorage.getItem(KEY)) ?? "";
  const saved = attempt(() => JSON.parse(sessionStorage.getItem(TAB) ?? localStorage.getItem(TAB)));
  for (const part in work) Object.assign(work[part], saved?.[part]);
  loadConversations();
  attempt(() => migrate(localStorage, key));
  attempt(() => migrate(sessionStorage, key));
  return key;
}

/** Migrates the first storage format: one item, {fields, grammars, exchanges, drafts}, of which each tab had its own copy. */
function migrate(storage, key) {
  if (!storage.getItem(PREFIX)) return;
  const { fields, grammars, exchanges, drafts } = JSON.parse(storage.getItem(PREFIX));
  Object.assign(work.fields, fields, { message: Object.values(drafts).filter(Boolean).join("\n") });
  Object.assign(work.grammars, grammars);
  for (const [mode, known] of Object.entries(conversations)) {
    const added = exchanges[mode].filter((old) => !known.some(({ user, content }) => user === old.user && content === old.content));
    for (const old of added) insert(mode, newExchange(mode, old));
  }
  saveTab(key);
  saveConversations();
  if (isStored.tab && isStored.conversations) storage.removeItem(PREFIX);
}
