//! Scans over runs of consecutive ranks.
//!
//! On the way up each team scans its members' totals, and its last member carries the team's total on. On the way down
//! that member broadcasts the fold of everything before the team, and each member adds what it has from the way up.
//! Results stay wide in memory, so only a total that is sent to the next level is rounded.

use super::composer::{Composer, Cut, Flow, Slot, Team};
use crate::Form::{Partial, Raw, Rounded};
use crate::Operand::{Input, Output};
use crate::layout::Tree;
use crate::{Collective, Schedule, Span, Step, Task};

pub(super) fn schedule(mut composer: Composer, task: &Task, tree: &Tree) -> Schedule {
    let slots = composer.slots.clone();
    let path = tree.path(task.rank);
    let last = tree.tiers.len() - 1;
    let chunks = slots.iter().map(|slot| slot.chunks).fold(1, u32::max);
    let children = |tier: usize| tree.tiers[tier].children(path[tier].group);
    // Groups are runs, so places are ranks.
    let member = |tier: usize, member: u32| tree.start(tier + 1, children(tier).start + member + 1) - 1;
    let takes_part = |slot: &&Slot| member(slot.stage.tier, path[slot.stage.tier].child) == task.rank;
    let run = |composer: &mut Composer, slot: &Slot, flow| {
        let tier = slot.stage.tier;
        let size = children(slot.stage.tier).len() as u32;
        let team = Team { size, own: path[tier].child, root: size - 1, member: &|at| member(tier, at) };
        composer.run(slot, &team, &Cut::Even(0..chunks), flow);
    };

    let scanned: Vec<_> = path.iter().map(|_| composer.buffer(Partial)).collect();
    let is_inclusive = |tier: usize| tier == last && task.collective == Collective::Scan;
    let own_part = |tier: usize| (path[tier].child > 0 || is_inclusive(tier)).then_some(scanned[tier]);
    // It holds the total on the way up and the prefix on the way down.
    let carried = composer.buffer(Partial);
    let all = Span::range(0, chunks);

    let (rising, falling) = slots.split_at(last + 1);
    let mut total = Input;
    for slot in rising.iter().filter(takes_part) {
        let tier = slot.stage.tier;
        run(
            &mut composer,
            slot,
            Flow { from: total, into: scanned[tier], sent: if tier == last { Raw } else { Rounded } },
        );
        if is_inclusive(tier) {
            total = scanned[tier];
        } else if let Some(before) = own_part(tier).filter(|_| tier > 0 && takes_part(&&rising[last + 1 - tier])) {
            composer.local(Step::new(all, [before, total], [carried]));
            total = carried;
        }
    }
    let mut prefix = scanned[0];
    for slot in falling.iter().filter(takes_part) {
        let tier = slot.stage.tier;
        let inherited = (tree.start(tier, path[tier].group) > 0).then_some(carried);
        if inherited.is_some() {
            run(&mut composer, slot, Flow::new(prefix, carried));
        }
        let parts: Vec<_> = inherited.into_iter().chain(own_part(tier)).collect();
        match parts[..] {
            [] => {}
            [only] if tier < last => prefix = only,
            _ => {
                prefix = if tier == last { Output } else { carried };
                composer.local(Step::new(all, parts, [prefix]));
            }
        }
    }
    composer.finish(chunks, chunks, None)
}
