# gnuplot -c plot.gnuplot TRANSPORT TEST: one SVG from summary.tsv. A bar spans the rounds.
transport = ARG1
test = ARG2

set terminal svg size 900,500 dynamic font "sans-serif,13" background "white" noenhanced
set datafile separator tab
set datafile missing NaN
set title (transport eq "tcp" ? "TCP over loopback" : "Shared memory").": ".test
set xlabel "message size"
set ylabel test eq "latency" ? "microseconds (lower is better)" : test eq "rate" ? "million messages a second" : "GB/s"
set logscale x 2
set xtics ("1 B" 1, "8 B" 8, "64 B" 64, "512 B" 512, "4 KiB" 2**12, "32 KiB" 2**15, "256 KiB" 2**18, "2 MiB" 2**21, "64 MiB" 2**26)
set autoscale xfix
set offsets graph 0.02, graph 0.02, 0, 0
if (test eq "bandwidth") { set yrange [0:*] } else { set logscale y; set format y "%g" }
set grid linecolor "#d0d0d0"
set key outside right top reverse Left
set errorbars small

# Ours are warm and thick, the peers cool and thin; each stack keeps its look in every plot.
array stack[11] = ["floor", "spinwire", "Open MPI on spinwire", "MPICH on spinwire", "ucx_perftest", "fi_pingpong", \
    "Open MPI", "Open MPI on UCX", "Open MPI on libfabric", "MPICH", "MPICH on libfabric"]
array colour[11] = ["#000000", "#d7191c", "#f07d00", "#c2188c", "#1b7837", "#7f7f7f", \
    "#08519c", "#41ab5d", "#4eb3d3", "#54278f", "#9e9ac8"]
array point[11] = [0, 7, 5, 9, 6, 2, 4, 12, 10, 8, 14]

rows(i) = sprintf("< grep -P '^%s\\t%s\\t%s\\t' summary.tsv", transport, stack[i], test)
measured = ""
do for [i = 1:|stack|] {
    set style line i linecolor rgb colour[i] linewidth (i >= 2 && i <= 4 ? 2.5 : 1.2) \
        pointtype point[i] pointsize 0.6 dashtype 1 + (i == 1)
    if (system(rows(i)[3:*]." || true") ne "") { measured = measured." ".i }
}
plot for [i in measured] rows(i + 0) using 4:5:6:7 with yerrorlines linestyle i + 0 title stack[i + 0]
