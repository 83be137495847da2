// Place an order, and watch it happen.

import { named, poll, Refusal, request } from "./api.js";
import { cents, count, field, h, options, redraw, statusChip, table } from "./dom.js";
import { canSlowDown, curl, headersFor, MODES, place } from "./placing.js";
import { age, axis, clock, lanes, spans, steps } from "./timeline.js";

const PRODUCTS_WATCHED = 4;

// Kept while the user looks at other views.
const draft = {
  customer: "alice",
  items: [{ sku: "book", quantity: 2 }],
  mode: "tcc",
  scenario: "smooth",
  slowly: false,
};

export function orderView({ shop, id, signal }) {
  const stage = h("section.stage", { "aria-label": "The order" });
  let watching = new AbortController();
  const watch = (orderId) => {
    watching.abort();
    watching = new AbortController();
    follow(stage, shop, orderId, AbortSignal.any([signal, watching.signal]));
  };
  if (id) watch(id);
  else {
    stage.append(
      h(
        ".card.empty",
        h("h1", "Watch a distributed transaction happen"),
        h(
          "p",
          "An order takes stock, is recorded and is paid for, in three services with a database each. Pick a mode and something to go wrong, and place one.",
        ),
      ),
    );
    poll(signal, 3000, () => request("/healthz"));
  }
  const onPlaced = (order) => {
    history.pushState(null, "", `#/order/${order.id}`);
    watch(order.id);
    stage.scrollIntoView({ block: "nearest" });
  };
  return h(".split", form(shop, signal, onPlaced), stage);
}

function form(shop, signal, onPlaced) {
  if (!shop.modes.includes(draft.mode)) [draft.mode] = shop.modes;
  const [lines, story, command, error] = [
    h(".lines"),
    h("p.muted.small"),
    h("pre", { tabindex: 0 }),
    h("p.error", { role: "alert" }),
  ];
  const scenarios = h(
    "select",
    {
      name: "scenario",
      change: ({ target }) => {
        draft.scenario = target.value;
      },
    },
    options(shop.scenarios.map((scenario) => [scenario.id, scenario.title])),
  );
  const slowly = h("input", {
    type: "checkbox",
    name: "slowly",
    checked: draft.slowly,
    change: () => {
      draft.slowly = slowly.checked;
    },
  });
  const scenario = () =>
    shop.scenarios.find((known) => known.id === draft.scenario && known.modes.includes(draft.mode)) ??
    shop.scenarios[0];
  const asked = () => [
    { customer: draft.customer, items: draft.items },
    headersFor(draft.mode, scenario(), draft.slowly),
  ];

  const update = () => {
    for (const [index, known] of shop.scenarios.entries())
      scenarios.options[index].disabled = !known.modes.includes(draft.mode);
    scenarios.value = scenario().id;
    slowly.disabled = !shop.lab || !canSlowDown(scenario());
    story.textContent = scenario().story;
    command.textContent = curl(...asked());
  };
  const drawLines = () => {
    lines.replaceChildren(...draft.items.map((item, index) => line(item, index, drawLines)));
    update();
  };
  const addLine = () => {
    draft.items.push({ sku: "pen", quantity: 1 });
    drawLines();
    lines.lastChild.firstChild.focus();
  };
  const submit = async (event) => {
    event.preventDefault();
    error.textContent = "";
    await place(...asked(), signal).then(
      (order) => signal.aborted || onPlaced(order),
      (refusal) => {
        error.textContent = refusal.message;
      },
    );
  };
  drawLines();

  const modes = shop.modes.map((mode) =>
    h(
      "label.mode",
      h("input", {
        type: "radio",
        name: "mode",
        value: mode,
        checked: mode === draft.mode,
        change: () => {
          draft.mode = mode;
        },
      }),
      h("b", MODES[mode][0]),
      h("small", MODES[mode][1]),
    ),
  );
  const customer = h("input", {
    name: "customer",
    value: draft.customer,
    list: "accounts",
    required: true,
    input: () => {
      draft.customer = customer.value;
    },
  });
  return h(
    "form.card.place",
    { submit, input: update, change: update, "aria-label": "Place an order" },
    h("fieldset", h("legend", "Mode"), h(".modes", modes)),
    field("What goes wrong", scenarios),
    story,
    h("label.check", slowly, "Slow motion"),
    field("Customer", customer),
    h("fieldset", h("legend", "Basket"), lines, h("button.link", { type: "button", click: addLine }, "+ Add a line")),
    h("button.primary", { type: "submit" }, "Place the order"),
    error,
    command,
    suggestions("accounts", "customer"),
    suggestions("products", "sku"),
  );
}

function line(item, index, redrawLines) {
  const remove = () => {
    draft.items.splice(index, 1);
    redrawLines();
  };
  return h(
    ".line",
    h("input", {
      name: "sku",
      value: item.sku,
      list: "products",
      required: true,
      "aria-label": "Product",
      input: ({ target }) => {
        item.sku = target.value;
      },
    }),
    h("input", {
      type: "number",
      min: 1,
      max: 1000000,
      value: item.quantity,
      required: true,
      "aria-label": "Quantity",
      input: ({ target }) => {
        item.quantity = target.valueAsNumber;
      },
    }),
    h(
      "button",
      { type: "button", disabled: draft.items.length === 1, "aria-label": "Remove this line", click: remove },
      "✕",
    ),
  );
}

function suggestions(collection, key) {
  const list = h("datalist", { id: collection });
  request(`/${collection}`).then(
    (page) => list.append(...options(page.items.map((row) => [row[key]]))),
    () => {},
  );
  return list;
}

function follow(stage, shop, id, signal) {
  const [summary, chart, balances, story] = [h("div", { role: "status" }), h("div"), h(".pair"), h(".card")];
  stage.replaceChildren(h(".card", summary, chart), balances, story);
  let quietPolls = 0;
  poll(
    signal,
    300,
    async () => {
      const order = await request(named("orders", id));
      redraw(summary, { ...order, timeline: null }, heading);
      const events = spans(order, age(order));
      redraw(chart, events, () => {
        const time = clock(events);
        return h(".scroll", h(".timeline", lanes(events, shop.participants, time), axis(time)));
      });
      redraw(story, order.timeline, () =>
        events.length > 0
          ? steps(events)
          : h("p.muted", "There is no timeline: it has not started, or has been purged."),
      );
      redraw(balances, await holdings(order), drawHoldings);
      // A late call can still reach the timeline after the order has ended.
      quietPolls = order.status === "pending" ? 0 : quietPolls + 1;
      return quietPolls < 12 ? 150 : 2000;
    },
    (error) => error instanceof Refusal && summary.replaceChildren(h("p.error", error.message)),
  );
}

function heading(order) {
  const basket = (order.items ?? [])
    .slice(0, PRODUCTS_WATCHED)
    .map((item) => `${count(item.quantity)} × ${item.sku}`)
    .join(", ");
  const more = order.items?.length > PRODUCTS_WATCHED ? ` and ${order.items.length - PRODUCTS_WATCHED} more` : "";
  return [
    h(
      ".heading",
      h("h1", `${MODES[order.mode][0]} order`),
      statusChip(order),
      h("a.small", { href: `#/order/${order.id}`, "data-key": "link" }, "Permalink"),
    ),
    h(
      "p.muted",
      `${order.customer} orders ${basket}${more}${order.total_cents == null ? "" : ` for ${cents(order.total_cents)}`}`,
    ),
    order.reason && h("p", h("b", order.reason.code), `: ${order.reason.detail}`),
    order.last_error && h("p.small", `Waiting on: ${order.last_error}`),
  ];
}

async function holdings(order) {
  const skus = [...new Set((order.items ?? []).map((item) => item.sku))].slice(0, PRODUCTS_WATCHED);
  const paths = [named("accounts", order.customer), ...skus.map((sku) => named("products", sku))];
  const [account, ...products] = await Promise.all(paths.map((path) => request(path).catch(() => null)));
  return { account, products: products.filter(Boolean) };
}

export const held = (value, format) => (value > 0 ? h("b.frozen", `❄ ${format(value)}`) : format(value));

export const productRow = (product) => [
  product.sku,
  count(product.available),
  held(product.frozen, count),
  count(product.sold),
];

export const accountRow = (account) => [
  account.customer,
  cents(account.balance_cents),
  held(account.frozen_cents, cents),
  cents(account.spent_cents),
];

function drawHoldings({ account, products }) {
  return [
    h(
      ".card",
      table(
        ["Stock now", "#Available", "#Frozen", "#Sold"],
        products.map(productRow),
        "No such product, or stock is down.",
      ),
    ),
    h(
      ".card",
      table(
        ["Money now", "#Balance", "#Frozen", "#Spent"],
        account ? [accountRow(account)] : [],
        "No such account, or payment is down.",
      ),
    ),
  ];
}
