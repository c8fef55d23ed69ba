//! The ratios as a picture.

use std::error::Error;
use std::path::Path;

use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use crate::rounds::Spread;

const ROW_HEIGHT: u32 = 24;
const COLOURS: [RGBColor; 2] = [RGBColor(46, 110, 178), RGBColor(214, 104, 32)];

pub struct Bar {
    tier: &'static str,
    label: String,
    ratio: Spread,
}

impl Bar {
    pub fn new(tier: &'static str, case: &str, peer: &str, ratio: Spread) -> Self {
        Self { tier, label: format!("{tier}, {case}: {peer}"), ratio }
    }
}

pub fn draw(bars: &[Bar], path: &Path) -> Result<(), Box<dyn Error>> {
    let canvas = SVGBackend::new(path, (860, bars.len() as u32 * ROW_HEIGHT + 100)).into_drawing_area();
    canvas.fill(&WHITE)?;
    let (longest, rows) = (bars.iter().map(|bar| bar.ratio.highest).fold(1.0, f64::max), bars.len() as f64);
    let mut chart = ChartBuilder::on(&canvas)
        .caption("Our hits a second over each peer's: median and spread", ("sans-serif", 22))
        .margin(12)
        .margin_left(310)
        .x_label_area_size(30)
        .build_cartesian_2d(0.0..longest * 1.12, 0.0..rows)?;
    let mut mesh = chart.configure_mesh();
    mesh.disable_y_mesh().max_light_lines(0).label_style(("sans-serif", 15));
    mesh.x_label_formatter(&|ratio| format!("{ratio:.0}x")).draw()?;
    let text = |side| TextStyle::from(("sans-serif", 16)).pos(Pos::new(side, VPos::Center));
    for (index, Bar { tier, label, ratio }) in bars.iter().enumerate() {
        let (middle, colour) = (rows - index as f64 - 0.5, COLOURS[usize::from(*tier != bars[0].tier)]);
        chart.draw_series([Rectangle::new([(0.0, middle - 0.35), (ratio.median, middle + 0.35)], colour.filled())])?;
        chart.draw_series([PathElement::new([(ratio.lowest, middle), (ratio.highest, middle)], BLACK)])?;
        let [(left, y), (right, _)] = [0.0, ratio.highest].map(|x| chart.backend_coord(&(x, middle)));
        canvas.draw_text(label, &text(HPos::Right), (left - 8, y))?;
        canvas.draw_text(&format!("{:.1}x", ratio.median), &text(HPos::Left), (right + 6, y))?;
    }
    chart.draw_series([PathElement::new([(1.0, 0.0), (1.0, rows)], BLACK.mix(0.6))])?;
    Ok(canvas.present()?)
}
