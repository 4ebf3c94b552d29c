// The server's routes. Addresses are relative, so that the page also works under a proxy's prefix.

export class KeyNeeded extends Error {}

export const key = {
  get: () => sessionStorage.getItem("key"),
  set: (value) => sessionStorage.setItem("key", value),
};

async function request(path, options = {}) {
  const headers = { "Content-Type": "application/json" };
  if (key.get()) headers.Authorization = `Bearer ${key.get()}`;
  const response = await fetch(path, { ...options, headers });
  if (response.ok) return response;
  const body = await response.json().catch(() => ({}));
  const message = body.error?.message ?? `The server answered with status ${response.status}.`;
  throw response.status === 401 ? new KeyNeeded(message) : new Error(message);
}

export async function fetchStats() {
  return (await request("v1/stats")).json();
}

export async function* streamEvents(path, body, signal) {
  const streaming = { ...body, stream: true, stream_options: { include_usage: true, continuous_usage_stats: true } };
  const response = await request(path, { method: "POST", body: JSON.stringify(streaming), signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { value, done } = await reader.read();
    if (done) throw new Error("The connection closed before the reply ended.");
    const events = (unfinished + value).split("\n\n");
    unfinished = events.pop();
    for (const data of events.map((event) => event.slice("data: ".length))) {
      if (data === "[DONE]") return;
      const event = JSON.parse(data);
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
}
