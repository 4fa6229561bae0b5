//! Figures for people to read.

/// Lays out rows of cells: the first column to the left, and the others to the right.
pub(crate) fn table(rows: &[impl AsRef<[String]>]) -> String {
    let mut widths: Vec<usize> = Vec::new();
    for row in rows.iter().map(AsRef::as_ref) {
        widths.resize(widths.len().max(row.len()), 0);
        for (width, text) in widths.iter_mut().zip(row) {
            *width = text.chars().count().max(*width);
        }
    }
    // `format!` panics on a width above 65,535, which a user's text can have.
    let cell = |(column, text): (usize, &String)| {
        let padding = " ".repeat(widths[column] - text.chars().count());
        if column == 0 { format!("{text}{padding}") } else { format!("   {padding}{text}") }
    };
    let line = |row: &[String]| {
        row.iter().enumerate().map(cell).collect::<String>().trim_end().to_owned() + "\n"
    };
    rows.iter().map(|row| line(row.as_ref())).collect()
}

/// Formats `value` with at least three significant digits.
pub(crate) fn rounded(value: f64) -> String {
    let decimals = if value == 0.0 { 0.0 } else { 2.0 - value.abs().log10().floor() };
    format!("{value:.*}", decimals.clamp(0.0, 6.0) as usize)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_work_grows_with_the_rows_and_not_with_their_square() {
        struct Row<'a>([String; 2], &'a std::cell::Cell<usize>);
        impl AsRef<[String]> for Row<'_> {
            fn as_ref(&self) -> &[String] {
                self.1.set(self.1.get() + 1);
                &self.0
            }
        }
        let looks = std::cell::Cell::new(0);
        let rows: Vec<_> = (0..1000).map(|n| Row([n.to_string(), "x".into()], &looks)).collect();
        assert!(table(&rows).starts_with("0     x\n1     x\n"));
        assert_eq!(looks.get(), 2 * rows.len());
    }

    #[test]
    fn a_cell_may_be_of_any_length() {
        let rows = [["a".repeat(70_000), "1".into()], ["b".into(), "2".into()]];
        assert_eq!(table(&rows).len(), 2 * 70_005);
    }

    #[test]
    fn figures_keep_three_digits() {
        assert_eq!([0.0, 0.031_26, 1.234, 12016.4].map(rounded), ["0", "0.0313", "1.23", "12016"]);
    }
}
