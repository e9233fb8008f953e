# gnuplot -c gains.gnuplot FILE TITLE: one SVG from lines of a transport, a name and a ratio.
set terminal svg size 900,400 dynamic font "sans-serif,13" background "white" noenhanced
set datafile separator tab
set title ARG2
set ylabel "times faster"
set logscale y 2
set format y "%g"
set offsets 0.6, 0.6, graph 0.1, graph 0.02
set grid ytics linecolor "#d0d0d0"
set key below horizontal reverse Left
set style fill solid

# Both transports list their names in one order, but either may lack some.
names = system("cut -f 2 ".ARG1." | awk '!seen[$0]++'")
place(name) = sum [i = 1:words(names)] (word(names, i) eq name ? i : 0)
set xtics scale 0 ()
do for [i = 1:words(names)] { set xtics add (word(names, i) i) }
array transport[2] = ["shm", "tcp"]
array label[2] = ["shared memory", "TCP"]
array colour[2] = ["#d7191c", "#f0a030"]

# gnuplot 5.4 can crash on a series that has no points.
present = system("cut -f 1 ".ARG1." | sort -u")
first = strstrt(present, transport[1]) ? 1 : 2
last = strstrt(present, transport[2]) ? 2 : 1

x(t) = strcol(1) eq transport[t] ? place(strcol(2)) + 0.36 * (t - 1.5) : NaN
# A bar starts at 1, so a loss hangs below that line.
plot for [t = first:last] ARG1 using (x(t)):3:(x(t) - 0.17):(x(t) + 0.17):(1):3 with boxxyerror linecolor rgb colour[t] title label[t], \
    for [t = first:last] ARG1 using (x(t)):($3 > 1 ? $3 : 1):(sprintf($3 < 10 ? "%.2f" : "%.0f", $3)) with labels offset 0,0.7 font ",10" notitle, \
    1 linecolor "black" notitle
