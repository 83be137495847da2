// The public API, and whether it is answering.

export const connection = new EventTarget();

export const rememberToken = (token) => sessionStorage.setItem("token", token.replace(/[^!-~]/g, ""));

export function authorization() {
  const token = sessionStorage.getItem("token");
  return token ? { Authorization: `Bearer ${token}` } : {};
}

export class Refusal extends Error {}

// Amounts have 64 bits. Those that a JavaScript number would round stay text.
const keepExact = (_key, value, context) =>
  value > Number.MAX_SAFE_INTEGER && typeof value === "number" ? (context?.source ?? value) : value;

/** Throws a `Refusal` if asking again would not help, and a plain error if it might. */
export async function request(path, { headers, ...init } = {}) {
  let response;
  let text;
  try {
    response = await fetch(path, { ...init, headers: { ...authorization(), ...headers } });
    text = await response.text();
  } catch {
    connection.dispatchEvent(new Event("lost"));
    throw new Error("The coordinator is not answering.");
  }
  connection.dispatchEvent(new Event(response.status === 401 ? "unauthorized" : "answered"));
  const type = response.headers.get("Content-Type") ?? "";
  const body = type.includes("json") ? JSON.parse(text, keepExact) : text;
  if (!type.includes("problem") && response.status < 500) return body;
  throw new (response.status < 500 && response.status !== 401 ? Refusal : Error)(body.detail ?? response.statusText);
}

export const named = (collection, name, ...rest) => ["", collection, encodeURIComponent(name), ...rest].join("/");

export const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

export const freshKey = () => [...crypto.getRandomValues(new Uint32Array(2))].map((part) => part.toString(36)).join("");

/** For requests that are safe to repeat. */
export async function insist(path, init, signal) {
  for (;;) {
    try {
      return await request(path, init);
    } catch (error) {
      if (error instanceof Refusal || signal.aborted) throw error;
      await sleep(250);
    }
  }
}

/** Calls `refresh` until the view is left, resting while the tab is hidden. It may return its next pause. */
export async function poll(signal, pauseMs, refresh, onError = () => {}) {
  while (!signal.aborted) {
    const asked = document.hidden ? undefined : await refresh().catch(onError);
    await sleep(typeof asked === "number" ? asked : pauseMs);
  }
}
