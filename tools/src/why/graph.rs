//! Who waits for whom. A vertex can go on once any of those that it waits for can, or once all can.

#[derive(Debug, Default)]
pub struct Graph {
    edges: Vec<Vec<usize>>,
    /// The same, backwards.
    waiters: Vec<Vec<usize>>,
    needs_all: Vec<bool>,
}

impl Graph {
    pub fn add_vertex(&mut self, needs_all: bool) -> usize {
        self.edges.push(Vec::new());
        self.waiters.push(Vec::new());
        self.needs_all.push(needs_all);
        self.edges.len() - 1
    }

    pub fn add_edge(&mut self, from: usize, to: usize) {
        self.edges[from].push(to);
        self.waiters[to].push(from);
    }

    pub fn edges(&self, from: usize) -> &[usize] {
        &self.edges[from]
    }

    /// Which vertices can go on, if the `free` ones can and the `barred` ones cannot.
    pub fn released_by(&self, free: &[usize], barred: &[usize]) -> Vec<bool> {
        let counts = self.edges.iter().zip(&self.needs_all);
        let needs = counts.map(|(edges, &all)| if all { edges.len().max(1) } else { 1 });
        let mut needs = Vec::from_iter(needs);
        barred.iter().for_each(|&it| needs[it] = usize::MAX);
        self.spread(free, &self.waiters, needs)
    }

    /// These, and the vertices that wait for any of them, at any distance.
    pub fn behind(&self, vertices: &[usize]) -> Vec<bool> {
        self.spread(vertices, &self.waiters, vec![1; self.edges.len()])
    }

    /// These, and the vertices that any of them waits for, at any distance but not through the `barred`.
    pub fn ahead(&self, vertices: &[usize], barred: &[usize]) -> Vec<bool> {
        let mut needs = vec![1; self.edges.len()];
        barred.iter().for_each(|&it| needs[it] = usize::MAX);
        self.spread(vertices, &self.edges, needs)
    }

    fn spread(&self, from: &[usize], along: &[Vec<usize>], mut needs: Vec<usize>) -> Vec<bool> {
        from.iter().for_each(|&it| needs[it] = 0);
        let mut reached = from.to_vec();
        while let Some(vertex) = reached.pop() {
            for &next in &along[vertex] {
                reached.extend((needs[next] == 1).then_some(next));
                needs[next] = needs[next].saturating_sub(1);
            }
        }
        needs.into_iter().map(|it| it == 0).collect()
    }

    /// Cycles among the vertices that are not `released`. They share no vertex, and each such vertex
    /// leads to one. A vertex that leads nowhere is a cycle of one.
    pub fn cycles(&self, released: &[bool]) -> Vec<Vec<usize>> {
        let (mut is_seen, mut cycles) = (released.to_vec(), Vec::new());
        for start in 0..self.edges.len() {
            let (mut path, mut at) = (Vec::new(), start);
            while !std::mem::replace(&mut is_seen[at], true) {
                let next = self.edges[at].iter().filter(|&&it| !released[it]);
                // A set of all ranks has the one that waits for it, which is the last choice.
                let next = next.min_by_key(|&it| path.last() == Some(it));
                path.push(at);
                at = next.map_or(at, |it| *it);
            }
            cycles.extend(
                path.iter()
                    .position(|&it| it == at)
                    .map(|from| path.split_off(from)),
            );
        }
        cycles
    }
}
