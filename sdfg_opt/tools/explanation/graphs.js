// A graph is drawn one node to a row, with each result running down a lane to its readers. That stays legible at any size.

const ROW = 24,
    LANE = 18;

function lanesOf(nodes) {
    const lastReader = nodes.map((_, at) => at);
    nodes.forEach(([parents], at) =>
        parents.forEach((parent) => {
            lastReader[parent] = at;
        }),
    );
    const busyUntil = [];
    return nodes.map((_, at) => {
        let lane = busyUntil.findIndex((row) => row <= at);
        if (lane < 0) lane = busyUntil.length;
        busyUntil[lane] = lastReader[at];
        return lane;
    });
}

function graph(nodes) {
    const lanes = lanesOf(nodes),
        count = lanes.reduce((most, lane) => Math.max(most, lane + 1), 1);
    const step = Math.min(LANE, 360 / count);
    const x = (at) => 14 + lanes[at] * step,
        y = (at) => (at + 0.5) * ROW;
    const edges = nodes.flatMap(([parents], at) =>
        parents.map(
            (parent) => `M${x(parent)} ${y(parent)}V${y(at) - ROW / 2}Q${x(parent)} ${y(at)} ${x(at)} ${y(at)}`,
        ),
    );
    const text = nodes.map(([, ...numbers]) => numbers.map((number) => report.strings[number]));
    return [
        shape(
            "svg",
            {width: 16 + count * step, height: nodes.length * ROW},
            shape("path", {d: edges.join("")}),
            text.map(([, kind], at) => shape("circle", {class: kind, cx: x(at), cy: y(at), r: 4.5})),
        ),
        tag(
            "div",
            {},
            text.map(([name, kind, reads, writes, lines]) =>
                tag(
                    "div",
                    {class: "node", title: lines},
                    tag("span", {class: kind}, name),
                    tag("code", {class: "faint"}, `${reads ? `${reads} ` : ""}\u2192 ${writes}`),
                ),
            ),
        ),
    ];
}

function graphs() {
    if (!report.drawings.length) return [faint("Nothing was compiled.")];
    const title = (drawing) => `${drawing.module}, ${drawing.direction}`;
    const stages = tag("div", {class: "stages"}),
        canvas = tag("div", {class: "graph"});

    function list() {
        const drawings = report.drawings.filter((drawing) => title(drawing) === select.value);
        const choices = drawings.map((drawing) => [
            [tag("span", {class: "clipped"}, drawing.stage), tag("span", {class: "faint"}, drawing.nodes.length)],
            () => canvas.replaceChildren(...graph(drawing.nodes)),
        ]);
        stages.replaceChildren(...chooser(choices, choices.length - 1));
    }

    const titles = [...new Set(report.drawings.map(title))];
    const select = tag(
        "select",
        {change: list, "aria-label": "Graph"},
        titles.map((text) => tag("option", {value: text}, text)),
    );
    list();
    return [
        faint("The graph after each stage, with its number of nodes. Point at a node for its source lines."),
        select,
        legend({
            map: "map",
            rows: "several passes over each row",
            tiles: "tiles with local arrays",
            library: "library node",
            view: "view",
            other: "left as a hook made it",
        }),
        tag("div", {class: "graphs"}, stages, canvas),
    ];
}
