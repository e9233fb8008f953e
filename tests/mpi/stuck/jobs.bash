#!/usr/bin/env bash
# The jobs of ../run that look into stuck programs. That script sets the variables.
# shellcheck disable=SC2154,SC2016

export SPINWIRE=$built/spinwire
stuck=$out/stuck
inside='unshare --pid --fork --mount-proc --kill-child'
# For a script of `look`. It finds the process by its lines in the log.
kill_rank_1='kill -KILL "$(grep -o "[0-9]* rank 1]" log | head -n 1 | cut -d" " -f1)"'

build_stuck() {
    [[ $stuck -nt $here/stuck/mpi.c ]] ||
        "$tools/with-mpi" "$mpi" cc -O1 -g -Wall -Wextra -Werror "$here/stuck/mpi.c" -o "$stuck" || fail "no build"
}

# looked RANKS SCRIPT COMMAND...
looked() { build_stuck; rm -f why; launch 60 "$here/stuck/look" "$@"; }

# looked_across SCRIPT COMMAND...: likewise, with one rank of the command on each of two hosts.
looked_across() {
    local near=localhost
    [[ $mpi != mpich ]] || near=192.0.2.1
    build_stuck
    launch 90 "$tools/far-host" "$here/stuck/look" 2 "$1" "${exec[@]}" hosts "$PWD/far-ssh" "$near,192.0.2.2" "${@:2}"
}

# explained RANKS CASE FIRST_LINE: `why` begins so, within its two seconds, and shows no payload.
explained() {
    looked "$1" 'timeout 2 "$SPINWIRE" why "$job" >why' "${exec[@]}" run "$1" "$stuck" "$2"
    begins "$3"
}

begins() {
    cat why >>log
    head -n 1 why | grep -qE -- "^$1" || fail "why does not begin with: $1"
    ! grep -qE $'secret|\033' why || fail "why shows a payload, or an escape"
}

said() { logged "$1" why; }

job_why_cycle() {
    explained 4 cycle 'Stuck: ranks 0-2 wait for each other in a cycle'
    said 'rank 0 waits in a receive from rank 1, tag 7, on MPI_COMM_WORLD \(MPI_Recv at stuck\+0x'
    said 'rank 1 waits in a send to rank 2, tag 8, on MPI_COMM_WORLD, 1 MiB \(MPI_Send '
    said 'rank 2 waits in a send to rank 0, tag 9, .*\(MPI_Wait '
    said 'rank 3 waits for the other ranks to finalize'
    logged "^spinwire\[$(hostname):[0-9]+ rank 1\] info: rank 2 on $(hostname)"
    logged "linked over $transport"
}

job_why_near_misses() {
    explained 4 near_misses 'Stuck: a message has come to rank 1, but its tag differs'
    said 'rank 1 waits in a probe for a message from rank 0, tag 43,'
    said 'rank 1 has an unreceived message from rank 0, tag 42, on MPI_COMM_WORLD, 16 B'
    said 'rank 2, but its communicator differs'
    said "from rank 0 \(the communicator's 3\), tag 42, on \"halo.u.1b..2J<b>\""
    said 'rank 3, but its source differs'
}

job_why_collectives() {
    explained 3 absent 'Stuck: ranks 0-1 wait in an allreduce of 8 bytes on MPI_COMM_WORLD, which rank 2 has not entered'
    said 'rank 2 waits in a receive from any rank, any tag'
    explained 2 mismatch 'Stuck: ranks 0-1 have entered different collectives on MPI_COMM_WORLD'
    said 'rank 0 waits in a broadcast of 4 bytes with root 1 .*MPI_Bcast'
}

job_why_lock() {
    explained 3 lock "Stuck: rank 0 waits for a shared lock on rank 2's part of the window \"grid\", and rank 1 holds an exclusive one"
    said 'rank 1 waits in a barrier'
}

job_why_holdups() {
    explained 3 computing 'Waiting: ranks 0-1 wait for rank 2, which is computing'
    explained 3 stopped 'Stuck: ranks 0-1 wait for rank 2, which is stopped'
    explained 2 overlapping 'Making progress: ranks 0-1 are computing'
}

# A shell around each rank hides the death from the launcher. A rank calls `exec` in the background, and
# answers a look only after that.
job_why_gone() {
    looked_across 'until "$SPINWIRE" why "$job" | grep -q "rank 1 is asleep"; do :; done
        '"$kill_rank_1"'
        until grep -q Killed log; do sleep 0.1; done
        timeout 2 "$SPINWIRE" why "$job" >why' sh -c '"$0" gone; exec sleep 60' "$stuck"
    begins 'Stuck: rank 0 waits for rank 1, which is gone'
    said 'rank 1 is process [0-9]+ on far'
}

# waiting RANK PEER: the percentage in that cell of the file `top`.
waiting() { sed -nE "/^Peers of rank $1:/,/^\$/s/^  rank $2 +[a-z]+ +([0-9]+)%.*/\1/p" top; }

job_top_waits() {
    looked 3 '"$SPINWIRE" top "$job" >top' "${exec[@]}" run 3 "$stuck" lopsided
    cat top >>log
    # MPICH does not show which of its receives a call waits for.
    [[ $mpi == mpich ]] || (($(waiting 0 1) > 2 * $(waiting 0 2))) || fail "rank 0 is not seen to wait for rank 1"
    (($(waiting 2 0) + $(waiting 2 1) > 2 * $(waiting 1 0))) || fail "rank 2 is not seen to wait in the barrier"
}

# Looks at a job that moves raise no alarm, and it ends well, with its report.
job_why_moving() {
    exec=("$SPINWIRE" exec --stall 2s --report report.html --report report.json "${exec[@]:2}")
    looked 2 '"$SPINWIRE" why "$job" >why; "$SPINWIRE" top "$job" >top; : >done
        while [ ! -s report.json ] || grep -q "ending.:.unfinished" report.json; do sleep 0.1; done' "${exec[@]}" run 2 "$stuck" moving
    begins 'Making progress'
    not_logged 'nothing has moved|has failed'
    logged "^rank 1 .* moving +[0-9]+% .* $transport\$" top
    logged "^  rank 0 +$transport .* eager-copy [0-9]+.* rendezvous-" top
    logged '"ending":"exit status: 0".*"kind":"imbalance","sign":"The one that waited least is rank 0' report.json
    logged "\"from\":1,\"to\":0,\"transport\":\"$transport\".*\"least\":16,\"most\":31.*\"least\":1048576" report.json
    logged '<title>From rank 0 to rank 1: [0-9.]+ MiB' report.html
}

# The time limit comes as Slurm's does: to the ranks first.
job_why_stall() {
    exec=("$SPINWIRE" exec --stall 1s "${exec[@]:2}")
    looked 3 'until grep -q "^Stuck" log; do sleep 0.1; done; kill -TERM $(cat pids) "$job"' "${exec[@]}" run 3 "$stuck" cycle
    logged '^spinwire: nothing has moved for 1s'
    logged '^spinwire: the job is being ended'
    (($(grep -c '^Stuck: ranks 0-2 wait for each other' log) == 2)) || fail "the log lacks one of two reports"
}

# The look is made on the far host, in a PID namespace from which only the network leads to the others.
job_why_two_hosts() {
    build_stuck
    launch 60 "$tools/far-host" "$here/stuck/look" 3 '
        far=$(grep -l "^NSpid:.*	1$" /proc/[0-9]*/status 2>/dev/null | cut -d/ -f3 |
            while read -r pid; do [ "$(readlink "/proc/$pid/ns/net")" != "$(readlink "/proc/$FAR_HOST/ns/net")" ] || echo "$pid"; done)
        there() { nsenter --target "$far" --net --uts --mount --pid timeout 2 "$SPINWIRE" why; }
        there >why
        near=$(grep -vx 1 pids)
        kill -STOP $near
        there >why-stopped' \
        "${exec[@]}" hosts "$PWD/far-ssh" localhost:2,192.0.2.2 -n 3 --oversubscribe \
        sh -c '[ "$(hostname)" = far ] && exec $1 "$0" cycle; exec "$0" cycle' "$stuck" "$inside"
    begins 'Stuck: ranks 0-2 wait for each other in a cycle'
    said '3 ranks on .*far'
    logged '^Stuck: rank 2 waits for ranks? 0.*not answer, though the host does' why-stopped
    logged 'spinwire\[far:1 rank 2\] info: .*linked over tcp'
}

# outage STEPS: see the script of that name. The far rank can be asked only over the network.
outage() {
    SPINWIRE_PORTS=7000 looked_across "'$here/stuck/outage' $1 >why" \
        sh -c '[ "$(hostname)" = far ] && exec "$0" outage; exec $1 "$0" outage' "$stuck" "$inside"
    cat why >>log
}

job_why_outage() {
    outage mended
    said '^dropped: Waiting: the link from rank . to rank . over tcp has broken, and is reconnecting'
    said '^unplugged: Waiting: rank 0 waits for rank 1, which does not answer, and neither does the host'
    said '^unplugged: Also: the link from rank 0 to rank 1 over tcp has broken'
    said '^mended: Making progress'
    said '^deadlocked: (Stuck|Waiting): ranks 0-1 wait for each other in a cycle'
    ! grep -v '^dropped: Also: the link' why | grep -E '^(dropped: (Stuck|Also)|(mended|deadlocked): .*link)' ||
        fail "why raised a false alarm"
    logged 'rank 0\] warn: the link to rank 1 on far at .* broke'
    logged "rank 1\] warn: the link to rank 0 on $(hostname) .*broke"
}

job_why_lost_link() {
    SPINWIRE_PEER_TIMEOUT=2s outage lost
    said '^lost: Waiting: the link from rank . to rank . over tcp is down: its host stopped answering'
}

# MPICH shows its ranks and its calls, with libfabric's tags.
job_why_mpich() {
    explained 4 cycle 'Stuck: ranks 0-2 wait for each other in a cycle'
    said 'rank 0 waits in a receive from rank 1 \(fi_addr [0-9]+\), tag .*\(MPI_Recv at stuck\+0x'
    logged "^spinwire\[$(hostname):[0-9]+ rank 1\] info: rank 2 on $(hostname) .*linked over $transport"
    logged "^spinwire\[$(hostname):[0-9]+ rank 2\] info: rank 1 on $(hostname)"
}

job_why_fabric() {
    cc -O1 -Wall -Wextra -Werror "$here/stuck/fabric.c" -o fabric -lfabric || fail "no build"
    looked 2 'timeout 2 "$SPINWIRE" why "$job" >why' "$SPINWIRE" exec ./fabric
    begins 'Stuck: a message has come to process [0-9]+, but its tag differs'
    said 'waits in a receive from process [0-9]+ \(fi_addr 0\), tag 0x12340000 ignoring 0xff'
    said 'waits in a send to process [0-9]+ \(fi_addr 1\), tag 5, 1 MiB'
    looked 2 'until grep -q "linked over" log && "$SPINWIRE" why "$job" | grep -q "^Stuck"; do :; done
        '"$kill_rank_1"'; until grep -q ^error log; do sleep 0.1; done' \
        "$SPINWIRE" exec ./fabric PMI_RANK
    logged "^error: rank 1 on $(hostname): the peer is down: "
}

stuck_jobs=(shm/why_holdups shm/top_waits tcp/why_{gone,outage})
[[ $mpi != mpich ]] || stuck_jobs+=(shm/why_mpich)
[[ $mpi == mpich ]] || stuck_jobs+=(shm/why_{cycle,near_misses,collectives,moving,stall} tcp/why_{lock,two_hosts,lost_link})
[[ $mpi != debian ]] || stuck_jobs+=(shm/why_fabric)
