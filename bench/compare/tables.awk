# One transport's Markdown tables, from summary.tsv. `names` lists its stacks, with | between them.

$1 == transport {
    figure[$2, $3, $4] = $5
    cell[$2, $3, $4] = short($5) " (" short($6) " to " short($7) ")"
    if ($2 ~ /^HPCC/) {
        if (!($3 in order)) results[++result_count] = $3
        order[$3] = $4
    } else if ($3 != "put-rate" && !($4 in listed)) {
        listed[$4]
        for (at = ++size_count; at > 1 && sizes[at - 1] > $4 + 0; at--) sizes[at] = sizes[at - 1]
        sizes[at] = $4 + 0
    }
}

END {
    stack_count = split(names, stacks, "|")
    unit["latency"] = unit["p99.9"] = "us"; unit["rate"] = unit["put-rate"] = "M/s"; unit["bandwidth"] = "GB/s"
    printf "\n## %s\n", transport
    if (size_count) {
        small = (8 in listed) ? 8 : sizes[1]
        large = (1048576 in listed) ? 1048576 : sizes[size_count]
        column(1, "latency", small); column(2, "p99.9", 8); column(3, "rate", small)
        column(4, "bandwidth", large); column(5, "put-rate", 8)
        table(5)
    }
    if (result_count) hpcc()
    if (size_count) { by_size("latency"); by_size("rate"); by_size("bandwidth") }
}

function short(value) { return sprintf(value >= 999.5 ? "%.0f" : "%.3g", value) }

function bytes(size) { return size % 1048576 == 0 ? size / 1048576 " MiB" : size % 1024 == 0 ? size / 1024 " KiB" : size " B" }

function shown(stack, test, size) { return ((stack, test, size) in cell) ? cell[stack, test, size] : "-" }

function column(number, test, size) { tests[number] = test; at_size[number] = size }

function by_size(test,    i) {
    printf "\n### %s by size\n", test
    for (i = 1; i <= size_count; i++) column(i, test, sizes[i])
    table(size_count)
}

function table(columns,    row, i) {
    printf "\n| |"
    for (i = 1; i <= columns; i++) printf " %s, %s, %s |", tests[i], bytes(at_size[i]), unit[tests[i]]
    printf "\n|---|"
    for (i = 1; i <= columns; i++) printf "---|"
    for (row = 1; row <= stack_count; row++) {
        printf "\n| %s |", stacks[row]
        for (i = 1; i <= columns; i++) printf " %s |", shown(stacks[row], tests[i], at_size[i])
    }
    ratios("spinwire", "", "peer", columns)
    ratios("Open MPI on spinwire", "MPI", "other MPI", columns)
    ratios("MPICH on spinwire", "MPI", "other MPI", columns)
    print ""
}

# How many times faster `ours` is than the best of the stacks that match `among`.
function ratios(ours, among, title, columns,    i, row, best, speed) {
    printf "\n| **%s against the best %s** |", ours, title
    for (i = 1; i <= columns; i++) {
        best = 0
        for (row = 1; row <= stack_count; row++) {
            speed = stacks[row] ~ among && stacks[row] !~ /floor|spinwire/ ? speed_of(stacks[row], i) : 0
            if (speed > best) best = speed
        }
        speed = speed_of(ours, i)
        printf " %s |", best && speed ? sprintf("**%.2fx**", speed / best) : "-"
    }
}

function speed_of(stack, i,    value) {
    value = figure[stack, tests[i], at_size[i]] + 0
    return value && unit[tests[i]] == "us" ? 1 / value : value
}

function hpcc(    i, name) {
    printf "\n| HPC Challenge, order %d | Open MPI 4 | on spinwire |\n|---|---|---|\n", order[results[1]]
    for (i = 1; i <= result_count; i++) {
        name = results[i]
        printf "| %s | %s | %s |\n", name, shown("HPCC on Open MPI 4", name, order[name]), shown("HPCC on spinwire", name, order[name])
    }
}
