//! Tables that fit the terminal. In a pipe they are plain, and nothing is cut.

use comfy_table::{
    CellAlignment, Color, ColumnConstraint, ContentArrangement, Row, Width, presets,
};
use console::{Style, Term};
use indicatif::HumanCount;
use reliable_mq::admin::Count;

use super::safe;

/// Below this a column says nothing, so the line may as well run over.
const NARROWEST: u16 = 12;
const GAP: u16 = 2;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Tone {
    Plain,
    Quiet,
    Good,
    Warning,
    Bad,
}

impl Tone {
    pub(crate) fn style(self) -> Style {
        match self {
            Self::Plain => Style::new(),
            Self::Quiet => Style::new().dim(),
            Self::Good => Style::new().green(),
            Self::Warning => Style::new().yellow(),
            Self::Bad => Style::new().red(),
        }
    }

    fn paint(self, cell: comfy_table::Cell) -> comfy_table::Cell {
        match self {
            Self::Plain => cell,
            Self::Quiet => cell.add_attribute(comfy_table::Attribute::Dim),
            Self::Good => cell.fg(Color::DarkGreen),
            Self::Warning => cell.fg(Color::DarkYellow),
            Self::Bad => cell.fg(Color::DarkRed),
        }
    }
}

/// A heading, and how its column is laid out.
#[derive(Clone, Copy)]
pub(crate) enum Column {
    Text(&'static str),
    Number(&'static str),
    /// A number that is left out if the terminal has no room for it.
    Spare(&'static str),
    /// Cut to fit the terminal.
    Cut(&'static str),
    /// Goes on over several lines to fit the terminal. No column beside it is cut.
    Wrapped(&'static str),
}

impl Column {
    fn name(self) -> &'static str {
        let (Self::Text(name)
        | Self::Number(name)
        | Self::Spare(name)
        | Self::Cut(name)
        | Self::Wrapped(name)) = self;
        name
    }

    /// With the gap before it.
    fn least_width(self, cells: &[Cell]) -> usize {
        let widths = cells.iter().map(|cell| console::measure_text_width(&cell.text));
        match self {
            Self::Cut(_) | Self::Wrapped(_) => NARROWEST.into(),
            _ => widths.fold(self.name().len(), usize::max) + usize::from(GAP),
        }
    }
}

pub(crate) struct Cell {
    text: String,
    tone: Tone,
}

/// The only way to make a cell, so all text in a table is safe.
pub(crate) fn cell(text: impl ToString) -> Cell {
    Cell { text: safe::line(&text.to_string()), tone: Tone::Plain }
}

pub(crate) fn optional(text: Option<impl ToString>) -> Cell {
    text.map_or_else(|| cell(""), cell)
}

/// Zero is quiet, so that the eye finds the rest.
pub(crate) fn number(value: u64, tone: Tone) -> Cell {
    cell(HumanCount(value)).tone(if value == 0 { Tone::Quiet } else { tone })
}

pub(crate) fn count(count: Count, tone: Tone) -> Cell {
    let mut cell = number(count.value, tone);
    cell.text.extend(count.capped.then_some('+'));
    cell
}

impl Cell {
    pub(crate) fn tone(self, tone: Tone) -> Self {
        Self { tone, ..self }
    }
}

pub(crate) struct Table {
    columns: Vec<(Column, Vec<Cell>)>,
}

impl Table {
    /// A column that is empty in every row is left out.
    pub(crate) fn new<const N: usize>(
        columns: [Column; N],
        rows: impl Iterator<Item = [Cell; N]>,
    ) -> Self {
        let mut columns = Vec::from(columns.map(|column| (column, Vec::new())));
        for row in rows {
            columns.iter_mut().zip(row).for_each(|((_, cells), cell)| cells.push(cell));
        }
        columns.retain(|(_, cells)| cells.iter().any(|cell| !cell.text.is_empty()));
        Self { columns }
    }

    pub(crate) fn render(mut self) -> String {
        let mut table = comfy_table::Table::new();
        table.load_style(presets::NOTHING);
        if !console::colors_enabled() {
            table.force_no_tty();
        }
        if let Some((_, width)) = Term::stdout().size_checked() {
            table.set_content_arrangement(ContentArrangement::Dynamic).set_width(width);
            let needed: usize =
                self.columns.iter().map(|(column, cells)| column.least_width(cells)).sum();
            if needed > usize::from(width) + usize::from(GAP) {
                self.columns.retain(|(column, _)| !matches!(column, Column::Spare(_)));
            }
        }
        table.set_truncation_indicator("…").set_header(self.columns.iter().map(|(column, _)| {
            comfy_table::Cell::new(column.name()).add_attribute(comfy_table::Attribute::Bold)
        }));

        let wraps = self.columns.iter().any(|(column, _)| matches!(column, Column::Wrapped(_)));
        for index in 0..self.columns.first().map_or(0, |(_, cells)| cells.len()) {
            let cells = self.columns.iter().filter_map(|(_, cells)| cells.get(index));
            let mut row =
                Row::from(cells.map(|cell| cell.tone.paint(comfy_table::Cell::new(&cell.text))));
            if !wraps {
                row.max_height(1);
            }
            table.add_row(row);
        }

        for (index, (layout, (column, _))) in table.column_iter_mut().zip(&self.columns).enumerate()
        {
            layout.set_padding((if index == 0 { 0 } else { GAP }, 0));
            let flexible = ColumnConstraint::LowerBoundary(Width::Fixed(NARROWEST));
            match column {
                Column::Text(_) => layout.set_constraint(ColumnConstraint::ContentWidth),
                Column::Number(_) | Column::Spare(_) => {
                    layout.set_cell_alignment(CellAlignment::Right);
                    layout.set_constraint(ColumnConstraint::ContentWidth)
                }
                // No safe text has this delimiter, so the cut falls anywhere and not only at a space.
                Column::Cut(_) => layout.set_constraint(flexible).set_delimiter('\0'),
                Column::Wrapped(_) => layout.set_constraint(flexible),
            };
        }
        table.trim_fmt()
    }
}
