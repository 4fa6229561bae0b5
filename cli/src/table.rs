//! Figures for people to read.

/// Lays out rows of cells: the first column to the left, and the others to the right.
pub(crate) fn table(rows: &[impl AsRef<[String]>]) -> String {
    let width = |column: usize| {
        rows.iter()
            .filter_map(|row| Some(row.as_ref().get(column)?.chars().count()))
            .max()
            .unwrap_or(0)
    };
    let cell = |(column, text): (usize, &String)| match column {
        0 => format!("{text:<0$}", width(0)),
        _ => format!("{text:>0$}", width(column) + 3),
    };
    let line = |row: &[String]| {
        row.iter().enumerate().map(cell).collect::<String>().trim_end().to_owned() + "\n"
    };
    rows.iter().map(|row| line(row.as_ref())).collect()
}

/// At least three significant digits.
pub(crate) fn rounded(value: f64) -> String {
    let decimals = if value == 0.0 { 0.0 } else { 2.0 - value.abs().log10().floor() };
    format!("{value:.*}", decimals.clamp(0.0, 6.0) as usize)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn figures_keep_three_digits() {
        assert_eq!([0.0, 0.031_26, 1.234, 12016.4].map(rounded), ["0", "0.0313", "1.23", "12016"]);
    }
}
