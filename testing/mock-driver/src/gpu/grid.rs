//! Gives a launch's blocks turns, as multiprocessors become free for them.

use std::sync::Mutex;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::time::Duration;

use super::block::Block;
use super::cache::DELAY;
use super::{Fault, Launch, MULTIPROCESSORS, gpu};
use crate::lock;

/// Blocks that have run, kept for their memory.
static SPARE: Mutex<Vec<Block>> = Mutex::new(Vec::new());

/// Runs a kernel to its end. A fault breaks the GPU's context, which ends its other kernels too.
pub fn run(launch: &Launch) {
    let gpu = gpu(launch.gpu);
    let mut blocks = Vec::new();
    if let Err(fault) = run_blocks(launch, &mut blocks) {
        eprintln!("mock CUDA: a kernel failed with status {}: {}", fault.status, fault.cause);
        gpu.failure.store(fault.status, Release);
    }
    if gpu.failure.load(Acquire) != 0 {
        return;
    }
    // What no fence has covered becomes visible only now, and with a delay well after the last relaxed store.
    DELAY.into_iter().for_each(std::thread::sleep);
    blocks.iter_mut().for_each(|block| block.memory.cache.finish(block.index));
    lock(&SPARE).extend(blocks);
}

fn run_blocks(launch: &Launch, blocks: &mut Vec<Block>) -> Result<(), Fault> {
    static LAUNCHES: AtomicU32 = AtomicU32::new(0);
    let number = LAUNCHES.fetch_add(1, Relaxed);
    let gpu = gpu(launch.gpu);
    let occupy = || gpu.occupied.try_update(AcqRel, Acquire, |count| (count < MULTIPROCESSORS).then_some(count + 1));
    let mut idle_sweeps = 0;
    while gpu.failure.load(Acquire) == 0 {
        while blocks.len() < launch.blocks as usize && occupy().is_ok() {
            let mut block = lock(&SPARE).pop().unwrap_or_default();
            // CUDA promises no order of blocks.
            let started = blocks.len() as u32;
            let index = if number.is_multiple_of(2) { started } else { launch.blocks - 1 - started };
            block.start(launch, index, (number / 2 + index).is_multiple_of(2));
            blocks.push(block);
        }
        let mut has_moved = false;
        let mut is_over = blocks.len() == launch.blocks as usize;
        for block in blocks.iter_mut() {
            if !block.is_done() {
                has_moved |= block.take_turn(launch)?;
                gpu.occupied.fetch_sub(block.is_done().into(), AcqRel);
            }
            is_over &= !block.memory.cache.tick() && block.is_done();
        }
        if is_over {
            break;
        }
        idle_sweeps = if has_moved { 0 } else { idle_sweeps + 1 };
        match idle_sweeps {
            0 => {}
            1..20 => std::thread::yield_now(),
            _ => std::thread::sleep(Duration::from_micros(200)),
        }
    }
    Ok(())
}
