//! The page's pictures, as inline SVG and CSS. Classes `c0` to `c7` are the colours.

use super::tables::parts;
use super::{Curve, escaped, percent, size, time};
use crate::workload::{Breakdown, Step};

const WIDTH: f64 = 900.0;
const LEFT: f64 = 64.0;
const RIGHT: f64 = WIDTH - 24.0;

fn legend(names: impl IntoIterator<Item = (usize, String)>) -> String {
    let entry =
        |(colour, name): (usize, String)| format!("<span><i class=c{}></i>{}</span>", colour % 8, escaped(&name));
    format!("<p class=legend>{}</p>\n", names.into_iter().map(entry).collect::<String>())
}

fn label(x: f64, y: f64, anchor: &str, text: &str) -> String {
    format!("<text x='{x:.1}' y='{y:.1}' text-anchor='{anchor}'>{}</text>", escaped(text))
}

fn picture(title: &str, height: f64, body: &str) -> String {
    format!("<div class=scroll><svg viewBox='0 0 {WIDTH} {height}' role=img aria-label='{title}'>{body}</svg></div>\n")
}

/// A bar for each named time, to one scale.
pub(super) fn bars(rows: &[(String, &Breakdown)]) -> String {
    let total = |breakdown| parts(breakdown).iter().map(|(_, time_us)| time_us).sum::<f64>();
    let longest = rows.iter().map(|(_, breakdown)| total(breakdown)).fold(f64::MIN_POSITIVE, f64::max);
    let mut body = String::new();
    let mut names = std::collections::BTreeMap::new();
    for (title, breakdown) in rows {
        body += &format!("<div>{}</div><div class=bar>", escaped(title));
        for (colour, (name, time_us)) in parts(breakdown).into_iter().enumerate().filter(|(_, part)| part.1 > 0.0) {
            let width = 100.0 * time_us / longest;
            let hint = format!("{name}: {}, {}", time(time_us), percent(time_us / total(breakdown)));
            body += &format!("<i class=c{colour} style='width:{width:.3}%' title='{hint}'></i>");
            names.insert(colour, name);
        }
        body += "</div>\n";
    }
    legend(names) + &format!("<div class=bars>{body}</div>\n")
}

/// Each stage's forward and backward passes.
pub(super) fn timeline(step: &Step) -> String {
    let stages = step.passes.len();
    let mut body = String::new();
    let row = (360.0 / stages as f64).clamp(3.0, 22.0);
    let x = |time_us: f64| LEFT + (RIGHT - LEFT) * time_us / step.total_us.max(f64::MIN_POSITIVE);
    for (stage, passes) in step.passes.iter().enumerate() {
        let top = stage as f64 * row;
        let mut paths = [String::new(), String::new()];
        let mut drawn = [0.0; 2];
        if stage % (14.0 / row).ceil() as usize == 0 {
            body += &label(LEFT - 8.0, top + row / 2.0 + 5.0, "end", &format!("stage {stage}"));
        }
        for &([start, end], is_backward) in passes {
            // Passes thinner than a pixel would only make the file large.
            let way = usize::from(is_backward);
            let width = (x(end) - x(start) - 0.3).max(0.4);
            if x(end) >= drawn[way] + 0.7 {
                paths[way] += &format!("M{:.1} {top:.1}h{width:.1}v{:.1}h-{width:.1}z", x(start), 0.85 * row);
                drawn[way] = x(end);
            }
        }
        body += &format!("<path class=c6 d='{}'/><path class=c7 d='{}'/>", paths[0], paths[1]);
    }
    let bottom = stages as f64 * row + 16.0;
    for time_us in (0..=4).map(|quarter| step.total_us * f64::from(quarter) / 4.0) {
        body += &label(x(time_us), bottom, "middle", &if time_us == 0.0 { "0".into() } else { time(time_us) });
    }
    legend([(6, "forward".into()), (7, "backward".into())]) + &picture("The passes of each stage", bottom + 6.0, &body)
}

/// Bus bandwidth over the logarithm of the size.
pub(super) fn curves(curves: &[Curve]) -> String {
    const BOTTOM: f64 = 300.0;
    let all = || curves.iter().flat_map(|curve| &curve.points).filter(|point| point.bytes > 0);
    let (low, high) = all().fold((63, 0), |(low, high), it| {
        (it.bytes.ilog2().min(low), (it.bytes.ilog2() + u32::from(!it.bytes.is_power_of_two())).max(high))
    });
    let (low, high) = if high > low { (low, high) } else { (low.saturating_sub(1), low + 1) };
    let peak = all().map(|point| point.busbw_gb_s).fold(1e-6, f64::max);
    let unit = 10_f64.powf((peak / 5.0).log10().floor());
    let tick = [1.0, 2.0, 5.0, 10.0].into_iter().map(|it| it * unit).find(|tick| 6.0 * tick >= peak).unwrap_or(peak);
    let ticks = (peak / tick).ceil();
    let digits = (-tick.log10().floor()).max(0.0) as usize;
    let x = |power: f64| LEFT + (RIGHT - LEFT) * (power - f64::from(low)) / f64::from(high - low);
    let y = |rate: f64| BOTTOM - (BOTTOM - 30.0) * rate / (ticks * tick);

    let mut body = label(0.0, 12.0, "start", "bus bandwidth, GB/s");
    for rate in (0..=ticks as u32).map(|at| f64::from(at) * tick) {
        body += &format!("<path class=grid d='M{LEFT} {:.1}H{RIGHT}'/>", y(rate));
        body += &label(LEFT - 8.0, y(rate) + 4.0, "end", &format!("{rate:.digits$}"));
    }
    for power in (low..=high).step_by((high - low).div_ceil(12) as usize).map(f64::from) {
        body += &label(x(power), BOTTOM + 18.0, "middle", &size(power.exp2()));
    }
    for (colour, Curve { name, points }) in (0..8).cycle().zip(curves) {
        let mut points: Vec<_> = points.iter().filter(|point| point.bytes > 0).collect();
        points.sort_by_key(|point| point.bytes);
        let place = |point: &crate::Prediction| (x((point.bytes as f64).log2()), y(point.busbw_gb_s));
        let line: String = points.iter().map(|point| place(point)).map(|(x, y)| format!("{x:.1},{y:.1} ")).collect();
        body += &format!("<polyline class=c{colour} points='{line}'/>");
        for point in points {
            let (x, y) = place(point);
            let choice = &point.choice;
            let hint = format!(
                "{name}, {}: {} by {}, {}",
                size(point.bytes as f64),
                time(point.time_us),
                choice.algorithm,
                choice.protocol.name()
            );
            body += &format!(
                "<circle class=c{colour} cx='{x:.1}' cy='{y:.1}' r='3.5'><title>{}</title></circle>",
                escaped(&hint)
            );
        }
    }
    legend(curves.iter().map(|curve| curve.name.clone()).enumerate())
        + &picture("Bus bandwidth by size", BOTTOM + 26.0, &body)
}
