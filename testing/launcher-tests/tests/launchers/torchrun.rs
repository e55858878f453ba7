//! PyTorch's `torchrun`.

use crate::bed::bed;

#[test]
fn programs_in_a_row_get_a_ticket_each_on_two_hosts() {
    let rank = "$PROGRAM; [ $RANK != 0 ] || sleep 0.3; PRETEND_HOSTS=2 $PROGRAM";
    bed!().run("torch", &format!("torchrun --nproc-per-node 3 --no-python sh -c '{rank}'")).completes(3, 2);
}

#[test]
fn one_host_needs_no_store() {
    let command = "TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 torchrun --standalone --nproc-per-node 2 --no-python \
                   sh -c 'echo store is $TORCHELASTIC_USE_AGENT_STORE; $PROGRAM'";
    bed!().run("torch", command).completes(2, 1).says("store is False", 2);
}

/// One agent's worker fails. The other agent restarts its own without counting that, since nothing failed there.
#[test]
fn a_restart_works_though_the_agents_count_differently() {
    let command = r#"
        agent() {
            PRETEND_HOSTS=2 torchrun --nnodes 2 --rdzv-backend c10d --rdzv-endpoint localhost:7100 --max-restarts 1 \
                --rdzv-conf is_host=$1 --no-python \
                sh -ec "\$PROGRAM; if mkdir $1; then $2; fi; echo restart count \$TORCHELASTIC_RESTART_COUNT"
        }
        agent 1 'exec sleep 90' &
        agent 0 'until [ -e 1 ]; do sleep 0.1; done; exit 1'
        wait $!"#;
    bed!().run("torch", command).completes(2, 2).says("restart count 0", 1).says("restart count 1", 1);
}

#[test]
fn an_absent_rank_is_named() {
    bed!().names_the_absent("torch", "torchrun --nproc-per-node 2 --no-python", "RANK");
}
