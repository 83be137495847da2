// One transaction of any flow, and what can be done about it.

import { isId } from "./address.js";
import { named, request } from "./api.js";
import { h, redraw, refusal, statusChip } from "./dom.js";
import { isJson } from "./flows.js";
import { time } from "./format.js";
import { actionForm, field, options } from "./forms.js";
import { panel } from "./panel.js";
import { story } from "./story.js";
import { chart, narrative } from "./timeline.js";
import { write } from "./writes.js";

/** @typedef {(verb: string, body?: unknown) => Promise<unknown>} Act */

/** A number that JavaScript would round is shown as it was written. @type {import("./api.js").Reviver} */
const reviver = (_key, value, context) =>
  typeof value === "number" && context?.source && context.source !== `${value}` ? JSON.rawJSON(context.source) : value;

/** @type {View} */
export function transactionView({ id, signal }) {
  if (!isId(id)) return h(".card", refusal("This address does not hold a whole transaction id."));
  const [actions, lanes, data, steps] = [h("div"), h("div"), h(".pair"), h(".card")];
  /** @type {Act} */
  const act = (verb, body) => {
    const [title, headers] = [`Ask to ${verb} …${id.slice(-8)}`, { Prefer: "respond-async" }];
    return write({ title, path: named("transactions", id, verb), headers, body: JSON.stringify(body) });
  };
  const load = async () => {
    /** @type {Transaction} */
    const it = await request(named("transactions", id), { reviver });
    // Only these change it, so that a note survives while it is being typed.
    redraw(actions, [it.status, it.phase, it.waiting_for, it.decided_at], () => buttons(it, act));
    redraw(lanes, story(it), (all) => chart(all, [], lanes));
    redraw(data, { Input: it.input, Outputs: it.outputs }, (parts) =>
      Object.entries(parts).map(([title, json]) => h(".card", h("h2", title), h("pre", JSON.stringify(json, null, 2)))),
    );
    redraw(steps, it.timeline, () => narrative(story(it)));
    return it;
  };
  const summary = panel({ signal, load, draw: heading, pauseMs: (it) => (it.status === "pending" ? 300 : 2000) });
  return h(".stack", h(".card", summary.element, actions, lanes), data, steps);
}

/** @param {Transaction} it */
const heading = ({ reason, ...it }) => [
  h(".heading", h("h1", `${it.flow}, as ${it.mode}`), statusChip(it)),
  h("p.muted.small", h("span.id", it.id), `, accepted ${time(it.accepted_at)}`),
  reason && h("p", h("b", reason.code), reason.participant && ` by ${reason.participant}`, `: ${reason.detail}`),
  it.last_error &&
    h(
      "p.small",
      `Waiting on: ${it.last_error.replace(/\.$/, "")}.`,
      it.next_retry_at && ` The next attempt is at ${time(it.next_retry_at)}.`,
    ),
  (it.resolutions ?? []).map((done) =>
    h("p.small", `${done.participant} was resolved by hand at ${time(done.at)}: ${done.note}`),
  ),
];

/** @param {Transaction} it @param {Act} act */
function buttons({ status, phase, mode, waiting_for, decided_at }, act) {
  if (status !== "pending") return [];
  /** A refusal shows among the writes. @param {string} verb @param {string} label */
  const button = (verb, label) => h("button", { "data-key": verb, click: () => act(verb).catch(() => {}) }, label);
  return [
    h(
      ".controls",
      phase === "held" ? button("confirm", "Confirm") : button("retry", "Retry now"),
      !decided_at && ["tcc", "saga", "xa"].includes(mode) && button("cancel", "Cancel"),
    ),
    waiting_for && resolver(waiting_for, act),
  ];
}

/** @param {string[]} participants @param {Act} act */
function resolver(participants, act) {
  const outcomes = [
    ["", "Its second phase is done"],
    ["applied", "Its first phase was applied"],
    ["refused", "Its first phase was refused"],
  ];
  /** @param {Query} values */
  const send = async ({ outcome, output, ...rest }) => {
    if (output && !isJson(output))
      throw new RangeError('Write the output as JSON, such as {"id": 7}, or leave it empty.');
    await act("resolve", {
      ...rest,
      ...(outcome && { outcome }),
      ...(output && { output: JSON.parse(output, reviver) }),
    });
  };
  const form = actionForm(
    "controls",
    send,
    field("Participant", h("select", { name: "participant" }, options(participants))),
    field("What you found", h("select", { name: "outcome" }, options(outcomes))),
    field("Its output, if it was applied", h("input", { name: "output" })),
    field("What you did", h("input", { name: "note", required: true })),
    h("button", { type: "submit" }, "Resolve"),
  );
  return h("details", h("summary", { "data-key": "by hand" }, "I have done a step by hand"), form);
}
