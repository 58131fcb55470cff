// Calls to the server, and its live feed. Addresses are relative, so the page works under a proxy's prefix too.

const SILENCE_MS = 10_000;
const RETRY_MS = 1000;

// A page that was opened with a password in its address may not fetch one that has it.
const address = (path) => new URL(path, location.origin + location.pathname);

/** Throws an Error with the server's `message`, `code` and, for a setting, `key`. */
export async function call(method, path, body) {
  const options = body && { body: JSON.stringify(body), headers: { "Content-Type": "application/json" } };
  const response = await fetch(address(path), { method, ...options }).catch(() => {
    throw new Error("The server cannot be reached.");
  });
  const isJson = response.headers.get("Content-Type")?.includes("json");
  const reply = await (isJson ? response.json() : response.text());
  if (response.ok) return reply;
  throw Object.assign(new Error(`The server answered ${response.status}.`), reply.error);
}

export function taskPath(id, part = "", query = {}) {
  const dots = id === "." || id === "..";
  const search = new URLSearchParams(dots ? { ...query, exact: id } : query);
  return `api/tasks/${dots ? "-" : encodeURIComponent(id)}${part}?${search}`;
}

/** Calls `handlers[name]` with each event's data, and `lost` whenever the feed breaks or falls silent. */
export function follow(handlers, lost) {
  let source, timer;

  function restartIn(ms, action) {
    clearTimeout(timer);
    timer = setTimeout(action, ms);
  }

  function fail() {
    source.close();
    lost();
    restartIn(RETRY_MS, open);
  }

  function open() {
    source?.close();
    clearTimeout(timer);
    // A browser has six connections to one server, so a hidden tab gives its own back.
    if (document.hidden) return;
    source = new EventSource(address("api/events?topic=settings&topic=history&topic=fleet"));
    source.onerror = fail;
    restartIn(SILENCE_MS, fail);
    for (const [name, handle] of Object.entries(handlers)) {
      source.addEventListener(name, (event) => {
        restartIn(SILENCE_MS, fail);
        handle(JSON.parse(event.data));
      });
    }
  }

  document.addEventListener("visibilitychange", open);
  open();
}
