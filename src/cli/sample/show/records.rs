//! A sample for scripts: one record for each metric and instance, in base units.

use std::io::{self, Write};

use serde::Serialize;
use serde_json::{Value, json};

use crate::cli::sample::builder::{LiveSample, SampleCell};
use crate::lock::Resource;
use crate::text::printable;

#[derive(Serialize)]
struct OutputRecord<'a> {
    metric: &'a str,
    instance: &'a str,
    value: Value,
    unit: &'a str,
}

fn records(sample: &LiveSample) -> impl Iterator<Item = OutputRecord<'_>> {
    let rows =
        sample.tables.iter().flat_map(|table| table.rows.iter().map(move |row| (table, row)));
    rows.flat_map(|(table, row)| {
        table.columns.iter().zip(&row.cells).map(|(column, cell)| {
            let value = match cell {
                None => Value::Null,
                Some(SampleCell::Whole(number)) => json!(number),
                Some(SampleCell::Number(number)) => json!(number),
                Some(SampleCell::Text(text)) => json!(**text),
            };
            OutputRecord {
                metric: &column.name,
                instance: &row.name,
                value,
                unit: &column.base_unit.unit,
            }
        })
    })
}

fn time(sample: &LiveSample) -> String {
    humantime::format_rfc3339_millis(sample.time).to_string()
}

pub fn print_json(sample: &LiveSample) -> io::Result<()> {
    let lock = |resource: Resource| {
        let seconds = sample.locked[resource as usize].map(|time| time.as_secs_f64());
        json!({"held": sample.condition.is_held(resource), "seconds": seconds})
    };
    let line = json!({
        "time": time(sample),
        "seconds": sample.elapsed.as_secs_f64(),
        "lock": {"cpu": lock(Resource::Cpu), "gpu": lock(Resource::Gpu)},
        "values": records(sample).collect::<Vec<_>>(),
    });
    writeln!(io::stdout(), "{line}")
}

pub fn print_csv_header() -> io::Result<()> {
    writeln!(io::stdout(), "time,metric,instance,value,unit")
}

pub fn print_csv(sample: &LiveSample) -> io::Result<()> {
    const HELD: &str = "hwperf.lock.held";
    let lock = Resource::ALL.map(|resource| {
        let value = json!(sample.condition.is_held(resource).map(u8::from));
        OutputRecord { metric: HELD, instance: resource.name(), value, unit: "" }
    });
    let (mut csv, time) = (csv::Writer::from_writer(Vec::new()), time(sample));
    for record in lock.into_iter().chain(records(sample).filter(|record| record.metric != HELD)) {
        let value = match &record.value {
            Value::Null => String::new(),
            Value::String(text) => as_text(text),
            number => number.to_string(),
        };
        csv.write_record([&time, record.metric, &as_text(record.instance), &value, record.unit])?;
    }
    // Written apart from the CSV writer, whose errors would hide a closed pipe.
    io::stdout().write_all(&csv.into_inner().map_err(|error| error.into_error())?)
}

/// Users name processes and jobs, and a spreadsheet would run a name such as `=1+1`.
fn as_text(text: &str) -> String {
    let quote = if text.starts_with(['=', '+', '-', '@']) { "'" } else { "" };
    format!("{quote}{}", printable(text))
}
