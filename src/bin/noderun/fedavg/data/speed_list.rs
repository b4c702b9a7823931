//! A file that lists each client's speed.

use std::collections::HashMap;

use anyhow::{Context, Result, ensure};

use super::names::canonical;
use super::numbers::{Decimal, looks_numeric};
use super::sheet::{Header, Row, Sheet};

/// Each client's place, by its id.
type Places<'a> = HashMap<&'a str, usize>;

/// A row for each client: its id and its speed, or the speed alone and in the order of `ids`.
pub fn parse(text: &str, ids: &[String], decimal: Option<Decimal>) -> Result<Vec<f64>> {
    let places: Places = ids.iter().map(String::as_str).zip(0..).collect();
    let is_data = |cell: &String| looks_numeric(cell) || places.contains_key(&*canonical(cell));
    let sheet = match Sheet::of_list(text, Header::Likely) {
        Ok(sheet) if !sheet.header.iter().flatten().any(is_data) => sheet,
        _ => Sheet::of_list(text, Header::Absent)?,
    };
    let rows = sheet.rows().collect::<Result<Vec<Row>>>()?;
    let (id_column, speed_column) = columns(&sheet, &rows, &places)?;
    let numbers = sheet.numbers(&[speed_column], decimal, None)?;

    let mut speeds = vec![None; ids.len()];
    for (index, row) in rows.iter().enumerate() {
        let (line, cell) = (row.line, row.cell(speed_column));
        let speed = numbers.number(cell).filter(|&speed| speed > 0.0).with_context(|| {
            format!("line {line}: {cell:?} is not a speed; write samples a second, as 120.5")
        })?;
        let client = match id_column.map(|column| canonical(row.cell(column))) {
            Some(id) => *places.get(&*id).with_context(|| {
                format!("line {line}: no client is called {id:?}; the first is {:?}", ids[0])
            })?,
            None => index,
        };
        ensure!(client < ids.len(), "line {line} is one more than the {} clients", ids.len());
        ensure!(
            speeds[client].replace(speed).is_none(),
            "line {line}: this client is listed twice"
        );
    }
    let found =
        |(speed, id): (Option<f64>, _)| speed.with_context(|| format!("client {id:?} has no line"));
    speeds.into_iter().zip(ids).map(found).collect()
}

/// The column of ids, if there is one, and that of speeds.
fn columns(sheet: &Sheet, rows: &[Row], places: &Places) -> Result<(Option<usize>, usize)> {
    let names = sheet.header.as_deref().unwrap_or_default();
    let says = |column: usize, word| {
        names.get(column).is_some_and(|name| name.to_lowercase().contains(word))
    };
    let speed = (0..sheet.width).find(|&column| says(column, "speed"));
    let speed = speed
        .or((sheet.width <= 2).then(|| sheet.width - 1))
        .context("it has more than two columns; call two of them client and speed")?;
    let mut others = (0..sheet.width).filter(|&column| column != speed);
    // An unnamed column is row numbers, which could pass for the ids of numbered clients.
    let holds_ids = |&column: &usize| {
        names.get(column).is_some_and(|name| !name.is_empty())
            && rows.iter().all(|row| places.contains_key(&*canonical(row.cell(column))))
    };
    let named = others.clone().find(|&column| says(column, "client"));
    Ok((named.or_else(|| others.clone().find(holds_ids)).or_else(|| others.next()), speed))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fedavg::random::{Purpose, Random};

    fn parse(text: &str) -> Result<Vec<f64>> {
        super::parse(text, &["north".into(), "süd".into()], None)
    }

    #[test]
    fn speeds_come_in_order_or_by_id() {
        for text in [
            "10\n2.5",
            "speed\n10\n\n2.5\n",
            "su\u{308}d,2.5\nnorth,10",
            "Client;Speed\n\"süd\"; 2,5\nnorth;10;\n",
            "note,speed,site\nold,2.5,süd\nnew,10,north\n",
        ] {
            assert_eq!(parse(text).unwrap(), [10.0, 2.5], "{text}");
        }
        let numbered = super::parse(",id,speed\n0,1,5\n1,0,7\n", &["0".into(), "1".into()], None);
        assert_eq!(numbered.unwrap(), [7.0, 5.0]);
    }

    #[test]
    fn a_missing_extra_or_bad_line_is_named() {
        for (text, cause) in [
            ("10", "\"süd\" has no line"),
            ("1\n2\n3", "line 3"),
            ("north,1\nnorth,2", "twice"),
            ("north,1\nwest,2", "line 2: no client is called \"west\""),
            ("north,fast\nsüd,2", "line 1: \"fast\""),
            ("1\n0", "line 2: \"0\""),
            ("north,1,2\nsüd,3,4", "more than two columns"),
        ] {
            assert!(parse(text).unwrap_err().to_string().contains(cause), "{text}");
        }
    }

    #[test]
    fn no_mutation_panics() {
        let mut random = Random::new(1, Purpose::Batches);
        for _ in 0..500 {
            let bytes = random.mutated("id,speed\nnorth,10\nsüd,2.5\n".as_bytes());
            assert!(parse(&String::from_utf8_lossy(&bytes)).map_or(true, |all| all.len() == 2));
        }
    }
}
