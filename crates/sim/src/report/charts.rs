//! The page's pictures, as inline SVG. Classes `c0` to `c7` are the colours.

use super::tables::parts;
use super::{Curve, escaped, percent, size, time};
use crate::Prediction;
use crate::workload::{Breakdown, Step};

const WIDTH: f64 = 1080.0;
const LEFT: f64 = 84.0;
const RIGHT: f64 = WIDTH - 72.0;
/// The room below a chart for its axis.
const AXIS: f64 = 44.0;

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

/// Round values from zero up to `most`, with their labels.
fn ticks(most: f64) -> Vec<(f64, String)> {
    let unit = 10_f64.powf((most / 8.0).log10().floor());
    let step = [1.0, 2.0, 5.0, 10.0].into_iter().map(|it| it * unit).find(|step| 8.0 * step >= most).unwrap_or(most);
    let digits = (-step.log10().floor()).max(0.0) as usize;
    (0..=(most / step) as u32)
        .map(|at| f64::from(at) * step)
        .map(|value| (value, format!("{value:.digits$}")))
        .collect()
}

/// Grid lines down to `bottom`, and below them an axis of time from zero at `left` to `most_us`.
fn time_axis(title: &str, left: f64, bottom: f64, most_us: f64) -> String {
    let (scale, unit) = [(1e6, "s"), (1e3, "ms")].into_iter().find(|it| most_us >= it.0).unwrap_or((1.0, "µs"));
    let mut body = label(f64::midpoint(left, RIGHT), bottom + 38.0, "middle", &format!("{title} ({unit})"));
    for (value, text) in ticks(most_us / scale) {
        let x = left + (RIGHT - left) * value * scale / most_us;
        body += &format!("<path class=grid d='M{x:.1} 0V{:.1}'/>", bottom + 4.0);
        body += &label(x, bottom + 18.0, "middle", &text);
    }
    body
}

/// A bar for each named time, to one scale.
pub(super) fn bars(rows: &[(String, &Breakdown)]) -> String {
    const ROW: f64 = 22.0;
    const MOST_LETTERS: usize = 44;
    let total = |breakdown| parts(breakdown).iter().map(|(_, time_us)| time_us).sum::<f64>();
    let longest_us = rows.iter().map(|(_, breakdown)| total(breakdown)).fold(1e-3, f64::max);
    let letters = rows.iter().map(|(title, _)| title.chars().count()).max().unwrap_or(0).min(MOST_LETTERS);
    let left = LEFT.max(16.0 + 7.5 * letters as f64);
    let bottom = ROW * rows.len() as f64;
    let mut body = time_axis("time of a step", left, bottom, longest_us);
    let mut names = std::collections::BTreeMap::new();
    for (at, (title, breakdown)) in rows.iter().enumerate() {
        let top = ROW * at as f64;
        let shown: String =
            title.chars().take(letters).chain((title.chars().count() > letters).then_some('…')).collect();
        body += &label(left - 8.0, top + 14.0, "end", &shown);
        let mut x = left;
        for (colour, (name, time_us)) in parts(breakdown).into_iter().enumerate().filter(|(_, part)| part.1 > 0.0) {
            let width = (RIGHT - left) * time_us / longest_us;
            let hint = format!("{name}: {}, {}", time(time_us), percent(time_us / total(breakdown)));
            body += &format!(
                "<rect class=c{colour} x='{x:.1}' y='{top}' width='{width:.1}' height='18'><title>{hint}</title></rect>"
            );
            x += width;
            names.insert(colour, name);
        }
        body += &label(x + 6.0, top + 14.0, "start", &time(total(breakdown)));
    }
    legend(names) + &picture("Where the time goes", bottom + AXIS, &body)
}

/// Each stage's forward and backward passes, until `end_us`.
fn passes(step: &Step, title: &str, end_us: f64) -> String {
    let stages = step.passes.len();
    let row = (320.0 / stages as f64).clamp(3.0, 22.0);
    let bottom = stages as f64 * row;
    let x = |time_us: f64| LEFT + (RIGHT - LEFT) * time_us.min(end_us) / end_us;
    let mut body = time_axis(title, LEFT, bottom, end_us);
    for (stage, passes) in step.passes.iter().enumerate() {
        let top = stage as f64 * row;
        let mut paths = [String::new(), String::new()];
        let mut drawn = [0.0; 2];
        if stage % (14.0 / row).ceil() as usize == 0 {
            body += &label(LEFT - 8.0, (top + row / 2.0 + 3.0).max(11.0), "end", &format!("stage {stage}"));
        }
        for &([start, end], is_backward) in passes.iter().take_while(|([start, _], _)| *start < end_us) {
            // Passes thinner than a pixel would only make the file large.
            let way = usize::from(is_backward);
            let width = (x(end) - x(start) - 0.4).max(0.4);
            if x(end) >= drawn[way] + 0.7 {
                paths[way] += &format!("M{:.1} {top:.1}h{width:.1}v{:.1}h-{width:.1}z", x(start), 0.85 * row);
                drawn[way] = x(end);
            }
        }
        body += &format!("<path class=c6 d='{}'/><path class=c0 d='{}'/>", paths[0], paths[1]);
    }
    picture("The passes of each stage", bottom + AXIS, &body)
}

/// The passes of a whole step. If they are too many to tell apart, also the first of them on a larger scale.
pub(super) fn timeline(step: &Step) -> String {
    const MOST_PASSES: usize = 160;
    let mut html = legend([(6, "forward".into()), (0, "backward".into())]);
    html += &passes(step, "time in the step", step.total_us.max(1e-3));
    let early = step.passes[step.passes.len() - 1].get(MOST_PASSES).map(|([start_us, _], _)| start_us.max(1e-3));
    html.extend(
        early
            .filter(|&end_us| end_us < 0.7 * step.total_us)
            .map(|end_us| passes(step, "the start of the step, enlarged", end_us)),
    );
    html
}

/// Curves over the logarithm of the size. `height` and `marks` place a point and the grid lines, from 0 to 1.
fn plot(
    curves: &[Curve],
    title: &str,
    marks: &[(f64, String)],
    height: impl Fn(&Prediction) -> f64,
    limit: Option<f64>,
) -> String {
    const BOTTOM: f64 = 300.0;
    let powers = || points(curves).map(|point| (point.bytes as f64).log2());
    let low = powers().fold(63.0, f64::min).floor();
    let high = powers().fold(low + 1.0, f64::max).ceil();
    let x = |power: f64| LEFT + (RIGHT - LEFT) * (power - low) / (high - low);
    let y = |height: f64| BOTTOM - (BOTTOM - 30.0) * height;

    let mut body = label(0.0, 14.0, "start", title)
        + &label(x(f64::midpoint(low, high)), BOTTOM + 38.0, "middle", "size of the call");
    for (height, text) in marks {
        body += &format!("<path class=grid d='M{LEFT} {:.1}H{RIGHT}'/>", y(*height));
        body += &label(LEFT - 8.0, y(*height) + 4.0, "end", text);
    }
    for power in (low as u32..=high as u32).step_by(((high - low) / 12.0).ceil() as usize).map(f64::from) {
        body += &label(x(power), BOTTOM + 18.0, "middle", &size(power.exp2()));
    }
    if let Some(limit) = limit {
        body += &format!("<path class=limit d='M{LEFT} {:.1}H{RIGHT}'/>", y(limit));
        body += &label(LEFT + 6.0, y(limit) - 5.0, "start", "limit of the busiest link at the last size");
    }
    for (at, Curve { name, points }) in curves.iter().enumerate() {
        let mut points: Vec<_> = points.iter().filter(|point| point.bytes > 0).collect();
        points.sort_by_key(|point| point.bytes);
        let place = |point: &Prediction| (x((point.bytes as f64).log2()), y(height(point)));
        let line: String = points.iter().map(|point| place(point)).map(|(x, y)| format!("{x:.1},{y:.1} ")).collect();
        // Every other curve is dashed and has smaller dots, so that it does not hide an equal one.
        let (dashes, radius) = if at % 2 == 1 { ("6 6", 2.5) } else { ("none", 4.5) };
        let colour = at % 8;
        body += &format!("<polyline class=c{colour} stroke-dasharray='{dashes}' points='{line}'/>");
        for point in points {
            let (x, y) = place(point);
            let Prediction { bytes, time_us, choice, .. } = point;
            let hint = format!(
                "{name}, {}: {} by {}, {}",
                size(*bytes as f64),
                time(*time_us),
                choice.algorithm,
                choice.protocol.name()
            );
            body += &format!(
                "<circle class=c{colour} cx='{x:.1}' cy='{y:.1}' r='{radius}'><title>{}</title></circle>",
                escaped(&hint)
            );
        }
    }
    legend(curves.iter().map(|curve| curve.name.clone()).enumerate()) + &picture(title, BOTTOM + AXIS, &body)
}

fn points(curves: &[Curve]) -> impl Iterator<Item = &Prediction> {
    curves.iter().flat_map(|curve| &curve.points).filter(|point| point.bytes > 0)
}

pub(super) fn bandwidths(curves: &[Curve], limit_gb_s: Option<f64>) -> String {
    let most = 1.05 * points(curves).map(|point| point.busbw_gb_s).chain(limit_gb_s).fold(1e-6, f64::max);
    let marks: Vec<_> = ticks(most).into_iter().map(|(rate, text)| (rate / most, text)).collect();
    plot(curves, "bus bandwidth (GB/s)", &marks, |point| point.busbw_gb_s / most, limit_gb_s.map(|rate| rate / most))
}

pub(super) fn times(curves: &[Curve]) -> String {
    let powers = || points(curves).map(|point| point.time_us.log10());
    let low = powers().fold(f64::MAX, f64::min).floor();
    let high = powers().fold(low + 1.0, f64::max).ceil();
    let height = |power: f64| (power - low) / (high - low);
    let mark = |power: f64| (height(power), time(10_f64.powf(power)).replace(".00 ", " ").replace(".0 ", " "));
    let marks: Vec<_> = (low as i32..=high as i32).map(f64::from).map(mark).collect();
    plot(curves, "time of the call", &marks, |point| height(point.time_us.log10()), None)
}
