//! The tutti command.

mod bench;
mod compare;
mod doctor;
mod explain;
mod output;
mod parsers;
mod plan;
mod relaunch;
mod run;
mod settings;
mod sim;
mod status;
mod stragglers;
mod topo;
mod trace;
mod tune;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

/// An error says why a command could not do its job.
type Result<T, E = Box<dyn std::error::Error>> = std::result::Result<T, E>;

/// Collective communication: start ranks, measure collectives, and look inside them.
#[derive(Parser)]
#[command(name = "tutti", version, after_help = EXAMPLES)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

const EXAMPLES: &str = "\
Examples:
  tutti bench allreduce -n 2     time and check allreduce between two processes
  tutti compare                  time Tutti beside the MPI on your PATH
  tutti run -n 4 ./solver        start four ranks of a program
  tutti plan allreduce -n 8      print and prove the schedule that would run
  tutti topo                     show this machine's CPUs, GPUs and NICs
  tutti tune                     measure this machine, so that later jobs choose well
  tutti explain allreduce -n 4   say which algorithm a call gets, and why
  tutti sim --help               predict a collective or a training step on any cluster
  tutti status                   see which rank of a running job is slow or stuck
  tutti trace job.json           see the same afterwards, from a trace
  tutti doctor                   check this host, and say what to change
  tutti settings                 list every setting and where its value came from";

#[derive(Subcommand)]
enum Command {
    Run(run::Arguments),
    Bench(bench::Arguments),
    Compare(compare::Arguments),
    Plan(plan::Arguments),
    Topo(topo::Arguments),
    Tune(tune::Arguments),
    Explain(explain::Arguments),
    Settings(settings::Arguments),
    Sim(Box<sim::Arguments>),
    Status(status::Arguments),
    Trace(trace::Arguments),
    Doctor(doctor::Arguments),
    /// Print the script that completes this command in a shell
    #[command(after_help = "\
Examples:
  source <(tutti completions bash)
  tutti completions fish > ~/.config/fish/completions/tutti.fish")]
    Completions {
        /// The shell
        #[arg(ignore_case = true)]
        shell: clap_complete::Shell,
    },
}

fn print_completions(shell: clap_complete::Shell) -> Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Arguments::command(), "tutti", &mut script);
    output::print(&String::from_utf8(script)?).map(drop)
}

fn main() -> ExitCode {
    let outcome = match Arguments::parse().command {
        Command::Run(arguments) => run::main(arguments),
        Command::Bench(arguments) => bench::main(&arguments),
        Command::Compare(arguments) => compare::main(&arguments).map(|()| ExitCode::SUCCESS),
        Command::Plan(arguments) => plan::main(&arguments).map(|()| ExitCode::SUCCESS),
        Command::Topo(arguments) => topo::main(&arguments).map(|()| ExitCode::SUCCESS),
        Command::Tune(arguments) => tune::main(&arguments),
        Command::Explain(arguments) => explain::main(&arguments),
        Command::Settings(arguments) => settings::main(&arguments).map(|()| ExitCode::SUCCESS),
        Command::Sim(arguments) => sim::main(&arguments).map(|()| ExitCode::SUCCESS),
        Command::Status(arguments) => status::main(&arguments).map(|()| ExitCode::SUCCESS),
        Command::Trace(arguments) => trace::main(&arguments).map(|()| ExitCode::SUCCESS),
        Command::Doctor(arguments) => doctor::main(&arguments),
        Command::Completions { shell } => print_completions(shell).map(|()| ExitCode::SUCCESS),
    };
    outcome.unwrap_or_else(|error| {
        output::tell(format_args!("{error}"));
        ExitCode::FAILURE
    })
}
