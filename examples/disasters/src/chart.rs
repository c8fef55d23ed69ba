//! Queries a second over time, one panel for each disaster.

use std::path::Path;

use plotters::prelude::*;

use crate::disaster::{Disaster, ONSET, REDIS_DIES};
use crate::instance::Caching;
use crate::report::Staged;
use crate::stage::SAMPLE;

const COLOURS: [RGBColor; 3] = [RGBColor(214, 104, 32), RGBColor(46, 110, 178), RGBColor(52, 140, 90)];
const FONT: &str = "sans-serif";

pub fn draw(staged: &[Staged], path: &Path) -> anyhow::Result<()> {
    let canvas = SVGBackend::new(path, (1080, 340)).into_drawing_area();
    canvas.fill(&WHITE)?;
    let step = SAMPLE.as_secs_f64();
    for (panel, (disaster, runs)) in canvas.split_evenly((1, staged.len())).iter().zip(staged) {
        let highest = runs.iter().flat_map(|run| &run.queries).copied().max().unwrap_or(0).max(1) as f64 / step;
        let mut chart = ChartBuilder::on(panel)
            .caption(disaster.title(), (FONT, 21))
            .margin(12)
            .x_label_area_size(42)
            .y_label_area_size(62)
            .build_cartesian_2d(0.0..disaster.length().as_secs_f64(), 0.0..highest * 1.35)?;
        let whole = |number: &f64| format!("{number:.0}");
        let mut mesh = chart.configure_mesh();
        mesh.disable_x_mesh().max_light_lines(0).x_labels(8).y_labels(7).label_style((FONT, 15));
        mesh.x_label_formatter(&whole).y_label_formatter(&whole).x_desc("seconds").y_desc("database queries a second");
        mesh.draw()?;
        for ((caching, run), colour) in Caching::ALL.iter().zip(runs).zip(COLOURS) {
            let points =
                (0..).zip(&run.queries).map(|(number, &count)| ((f64::from(number) + 0.5) * step, count as f64 / step));
            chart
                .draw_series([PathElement::new(points.collect::<Vec<_>>(), colour.stroke_width(2))])?
                .label(caching.name())
                .legend(move |(x, y)| PathElement::new([(x, y), (x + 18, y)], colour.stroke_width(3)));
        }
        match disaster {
            Disaster::Flood | Disaster::HotKey => {}
            Disaster::Avalanche => {
                for (time, text) in [(ONSET, "expiry"), (REDIS_DIES, "Redis dies")] {
                    let (x, top) = (time.as_secs_f64(), highest * 1.3);
                    chart.draw_series([PathElement::new([(x, 0.0), (x, top)], BLACK.mix(0.4))])?;
                    chart.draw_series([Text::new(text, (x + 0.2, top), (FONT, 16))])?;
                }
                let mut legend = chart.configure_series_labels();
                legend.position(SeriesLabelPosition::Coordinate(8, 32)).background_style(WHITE).label_font((FONT, 15));
                legend.draw()?;
            }
        }
    }
    Ok(canvas.present()?)
}
