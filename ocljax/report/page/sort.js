for (const header of document.querySelectorAll("table.sortable th")) {
  header.addEventListener("click", () => {
    const numeric = header.classList.contains("number");
    const before = header.getAttribute("aria-sort");
    const descending = before ? before === "ascending" : numeric;
    for (const other of header.parentElement.children) other.removeAttribute("aria-sort");
    header.setAttribute("aria-sort", descending ? "descending" : "ascending");

    const sign = descending ? -1 : 1;
    const compare = (one, other) => {
      const [a, b] = [one, other].map((row) => row.cells[header.cellIndex]);
      if (!numeric) return sign * a.textContent.localeCompare(b.textContent, "en", { numeric: true });
      // An empty cell comes last in both directions.
      const [emptyA, emptyB] = [a, b].map((cell) => cell.dataset.value === undefined);
      return emptyA || emptyB ? emptyA - emptyB : sign * (a.dataset.value - b.dataset.value);
    };
    const body = header.closest("table").tBodies[0];
    for (const row of [...body.rows].sort(compare)) body.append(row);
  });
}
