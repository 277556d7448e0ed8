// A sortable table. A column has a `title`, a `value` to sort by, and perhaps a `show` and the flag `figure`.

const ROWS_AT_ONCE = 300;

class Table {
  constructor(id, columns, sortedBy, onChoose) {
    Object.assign(this, { home: byId(id), columns, sortedBy, onChoose, descending: true, limit: ROWS_AT_ONCE });
    this.scroller = element("div", { className: "scroll" });
    this.foot = element("p", { className: "quiet" });
    this.home.append(this.scroller, this.foot);
  }

  show(rows, marked) {
    Object.assign(this, { rows, marked });
    const column = this.columns[this.sortedBy];
    const compare = new Intl.Collator("en", { numeric: true }).compare;
    const order = (a, b) => (typeof a === "string" || typeof b === "string" ? compare(a ?? "", b ?? "") : a - b);
    const sign = this.descending ? -1 : 1;
    const sorted = column ? [...rows].sort((a, b) => sign * order(column.value(a), column.value(b))) : rows;
    const head = element("thead", {}, element("tr", {}, ...this.columns.map((_, at) => this.heading(at))));
    const body = element("tbody", {}, ...sorted.slice(0, this.limit).map((row) => this.row(row)));
    this.scroller.replaceChildren(element("table", {}, head, body));
    this.foot.replaceChildren(`${count(Math.min(this.limit, rows.length))} of ${count(rows.length)} rows `);
    if (rows.length > this.limit) {
      this.foot.append(element("button", { onclick: () => this.change({ limit: 4 * this.limit }) }, "Show more"));
    }
  }

  change(properties) {
    Object.assign(this, properties).show(this.rows, this.marked);
  }

  heading(at) {
    const { title, figure } = this.columns[at];
    const onclick = () => {
      this.change({ descending: at === this.sortedBy ? !this.descending : Boolean(figure), sortedBy: at });
      this.scroller.querySelectorAll("th button")[at].focus();
    };
    const ariaSort = at !== this.sortedBy ? "none" : this.descending ? "descending" : "ascending";
    return element("th", { className: figure ? "figure" : "", ariaSort }, element("button", { onclick }, title));
  }

  row(row) {
    const cells = this.columns.map(({ value, show, figure }) => {
      const content = value(row) === null ? "" : show ? show(value(row), row) : value(row);
      return element("td", { className: figure ? "figure" : "" }, content);
    });
    const line = element("tr", { className: row === this.marked ? "marked" : "" }, ...cells);
    if (this.onChoose) {
      line.tabIndex = 0;
      line.onclick = () => {
        this.scroller.querySelector(".marked")?.classList.remove("marked");
        line.classList.add("marked");
        this.onChoose((this.marked = row));
      };
      line.onkeydown = (event) => event.key === "Enter" && line.click();
    }
    return line;
  }
}
