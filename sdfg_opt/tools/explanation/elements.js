// Strings only ever become text nodes or attribute values, so no name can become markup.

const report = JSON.parse(document.getElementById("data").textContent);
const ROWS_AT_FIRST = 25;

function filled(node, attributes, children) {
    for (const [name, value] of Object.entries(attributes)) {
        if (typeof value === "function") node.addEventListener(name, value);
        else if (value !== null) node.setAttribute(name, value);
    }
    for (const child of children.flat()) if (child !== null) node.append(child);
    return node;
}

const tag = (name, attributes, ...children) => filled(document.createElement(name), attributes, children);
const shape = (name, attributes, ...children) =>
    filled(document.createElementNS("http://www.w3.org/2000/svg", name), attributes, children);
const faint = (text) => tag("p", {class: "faint"}, text);
const sum = (items, value) => items.reduce((total, item) => total + value(item), 0);
const plural = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
const percent = (share) => `${Math.round(100 * share)}%`;

function scaled(value, units) {
    const [unit, name] = units.find(([unit]) => value >= 0.9995 * unit) ?? units.at(-1);
    return `${Number((value / unit).toPrecision(3))} ${name}`;
}

const size = (bytes) =>
    scaled(bytes, [
        [1e9, "GB"],
        [1e6, "MB"],
        [1e3, "kB"],
        [1, "B"],
    ]);
const time = (seconds) =>
    scaled(seconds, [
        [1, "s"],
        [1e-3, "ms"],
        [1e-6, "\u00b5s"],
    ]);
const rate = (flops) =>
    scaled(flops, [
        [1e12, "TFLOP/s"],
        [1e9, "GFLOP/s"],
        [1e6, "MFLOP/s"],
        [1e3, "kFLOP/s"],
    ]);
const bar = (share, kind) => tag("div", {class: `bar ${kind}`}, tag("div", {style: `width: ${100 * share}%`}));
const legend = (names) =>
    tag(
        "p",
        {class: "legend"},
        Object.entries(names).map(([kind, name]) => tag("span", {class: kind}, `\u25cf ${name}`)),
    );

// A column has a `title`, a `cell`, and perhaps a `width` and a `rank` to sort by, lowest first.
function table(columns, items, {details = null, sortedBy = null} = {}) {
    const holder = tag("div", {});
    let shown = ROWS_AT_FIRST;

    function row(item) {
        const cells = columns.map((column) => tag("td", {class: column.class ?? null}, column.cell(item)));
        if (!details) return tag("tr", {}, cells);
        let open = null;
        const toggle = () => {
            if (open) open.remove();
            open = open ? null : tag("tr", {class: "details"}, tag("td", {colspan: columns.length}, details(item)));
            if (open) line.after(open);
            line.setAttribute("aria-expanded", Boolean(open));
        };
        const keydown = (event) => event.key === "Enter" && toggle();
        const line = tag("tr", {tabindex: 0, "aria-expanded": false, click: toggle, keydown}, cells);
        if (items.length === 1) queueMicrotask(toggle);
        return line;
    }

    function heading(column) {
        const click = () => {
            sortedBy = column;
            draw();
        };
        const order = column === sortedBy ? "other" : null;
        const attributes = {class: column.class ?? null, style: `width: ${column.width ?? "auto"}`, "aria-sort": order};
        return tag("th", attributes, column.rank ? tag("button", {click, title: "Sort"}, column.title) : column.title);
    }

    function draw() {
        const sorted = sortedBy ? [...items].sort((a, b) => sortedBy.rank(a) - sortedBy.rank(b)) : items;
        holder.replaceChildren(tag("table", {}, tag("tr", {}, columns.map(heading)), sorted.slice(0, shown).map(row)));
        const click = () => {
            shown = items.length;
            draw();
        };
        if (shown < items.length) holder.append(tag("button", {class: "more", click}, `Show all ${items.length}`));
    }

    draw();
    return holder;
}

// Buttons of which one is pressed. Each choice is what the button holds, and what to do.
function chooser(choices, first) {
    const buttons = choices.map(([content], at) => tag("button", {click: () => choose(at)}, content));

    function choose(chosen) {
        buttons.forEach((button, at) => button.setAttribute("aria-pressed", at === chosen));
        choices[chosen][1]();
    }

    choose(first);
    return buttons;
}
