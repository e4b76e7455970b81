function roofline() {
    if (!report.bandwidth) return [faint("Nothing was timed.")];
    const points = ["forward", "backward"].flatMap((direction) =>
        report[direction]
            .filter((kernel) => kernel.launches && kernel.flops && kernel.bytes && kernel.seconds)
            .map((kernel) => ({
                kernel,
                direction,
                x: kernel.flops / kernel.bytes,
                y: (kernel.flops * kernel.ids.length) / kernel.seconds,
            })),
    );
    if (!points.length) return [faint("No kernel does floating-point arithmetic.")];

    const [left, right, top, bottom] = [96, 880, 20, 440];
    const peak = Math.max(report.peak, ...points.filter(({kernel}) => kernel.kind === "library").map(({y}) => y));
    const ridge = peak / report.bandwidth;
    const decades = (values) => [
        Math.floor(Math.log10(Math.min(...values) / 1.2)),
        Math.ceil(Math.log10(Math.max(...values) * 1.2)),
    ];
    const [x0, x1] = decades([ridge, ...points.map((point) => point.x)]);
    const [y0, y1] = decades([peak, report.bandwidth * 10 ** x0, ...points.map((point) => point.y)]);
    const across = (x) => left + ((Math.log10(x) - x0) / (x1 - x0)) * (right - left);
    const up = (y) => bottom - ((Math.log10(y) - y0) / (y1 - y0)) * (bottom - top);
    const powers = (low, high) => Array.from({length: high - low + 1}, (_, at) => Number(`1e${low + at}`));
    const label = (x, y, anchor, text) => shape("text", {x, y, "text-anchor": anchor}, text);

    const grid = [
        ...powers(x0, x1).flatMap((x) => [
            shape("path", {class: "grid", d: `M${across(x)} ${top}V${bottom}`}),
            label(across(x), bottom + 18, "middle", String(x)),
        ]),
        ...powers(y0, y1).flatMap((y) => [
            shape("path", {class: "grid", d: `M${left} ${up(y)}H${right}`}),
            label(left - 8, up(y) + 4, "end", rate(y)),
        ]),
    ];
    const roof = `M${left} ${up(report.bandwidth * 10 ** x0)}L${across(ridge)} ${up(peak)}H${right}`;
    points.sort((a, b) => b.kernel.seconds - a.kernel.seconds);
    const radius = (kernel) => 3 + 11 * Math.sqrt(kernel.seconds / points[0].kernel.seconds);
    const dots = points.map(({kernel, direction, x, y}) =>
        shape(
            "circle",
            {class: `${kernel.kind} ${direction}`, cx: across(x), cy: up(y), r: radius(kernel)},
            shape("title", {}, `${kernel.ids[0]} ${kernel.title}\n${time(kernel.seconds)}, ${rate(y)}`),
        ),
    );

    const named = [];
    for (const point of points) {
        const near = (other) =>
            Math.abs(across(other.x) - across(point.x)) < 56 && Math.abs(up(other.y) - up(point.y)) < 18;
        if (named.length < 10 && !named.some(near)) named.push(point);
    }
    return [
        faint(
            `The roof is what this machine reaches: a copy at ${size(report.bandwidth)}/s, and arithmetic at ` +
                `${rate(peak)}. A kernel lies above it if its data stay in the caches or a mask lets it skip tiles.`,
        ),
        shape(
            "svg",
            {class: "roofline", viewBox: "0 0 900 484", role: "img", "aria-label": "Roofline plot"},
            grid,
            shape("path", {class: "roof", d: roof}),
            dots,
            named.map(({kernel, x, y}) => label(across(x) + radius(kernel) + 4, up(y) + 4, "start", kernel.ids[0])),
            label((left + right) / 2, bottom + 40, "middle", "operations per byte moved"),
        ),
        legend({generated: "generated", library: "library call"}),
        faint("Forward kernels are filled, backward ones are rings, and a larger one takes more time."),
    ];
}
