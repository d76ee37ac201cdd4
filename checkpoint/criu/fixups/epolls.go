package fixups

import (
	"bytes"
	"encoding/binary"
	"errors"
	"iter"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"drover.dev/drover/checkpoint/proc"
)

const (
	// kernelFacts is where CRIU keeps what it has found out about the kernel.
	kernelFacts = "/run/criu.kdat"
	// manyWatches is where CRIU's checks begin to cost more than Drover's.
	manyWatches = 500
)

// Epolls spares a dump its check of each watched file, for which the kernel searches the whole epoll set: 0.6 s for 5,000
// connections, and a hundred times that for ten times as many. Drover makes the check, and tells CRIU that the kernel cannot.
type Epolls struct {
	// falseFacts is a file, if the trick is worth playing and works on this CRIU.
	falseFacts string
	tried      bool
}

// Foresee takes running processes by their inner pids, and a folder for the false file.
func (e *Epolls) Foresee(dir string, pids map[int]int) {
	if e.tried {
		return
	}
	count := 0
	tables, _ := proc.TablesOf(slices.Collect(maps.Values(pids)))
	for pid, set := range epollSets(tables) {
		watches, _ := proc.Watches(pid, set)
		count += len(watches)
	}
	if count >= manyWatches {
		e.tried = true
		if file := filepath.Join(dir, "kernel-facts"); denyEpollComparison(file) == nil {
			e.falseFacts = file
		}
	}
}

// Vouch takes the frozen processes. It leaves the checks to CRIU if any watched file has changed its number.
func (e *Epolls) Vouch(v View, tables proc.Tables) error {
	if e.falseFacts == "" {
		return nil
	}
	for pid, set := range epollSets(tables) {
		watches, err := proc.Watches(pid, set)
		if err != nil || slices.ContainsFunc(watches, func(w proc.Watch) bool { return !w.IsIn(tables[pid]) }) {
			return err
		}
	}
	return v.cover(kernelFacts, e.falseFacts)
}

// epollSets yields each one's process and descriptor.
func epollSets(tables proc.Tables) iter.Seq2[int, int] {
	return func(yield func(pid, set int) bool) {
		for pid, table := range tables {
			for _, file := range table {
				if file.Name == proc.EpollName && !yield(pid, file.Fd) {
					return
				}
			}
		}
	}
}

// denyEpollComparison writes the false facts, and has CRIU prove that they mean what they should.
func denyEpollComparison(file string) error {
	// The flag lies so far behind the value of fs.nr_open.
	const flagOffset = 6
	facts, readErr := os.ReadFile(kernelFacts)
	text, _ := os.ReadFile("/proc/sys/fs/nr_open")
	limit, err := strconv.ParseUint(strings.TrimSpace(string(text)), 10, 32)
	if err := errors.Join(readErr, err); err != nil {
		return err
	}
	at := bytes.LastIndex(facts, append(binary.NativeEndian.AppendUint32(nil, uint32(limit)), 0, 1, 1))
	if at < 0 {
		return errors.New("CRIU's facts have another layout")
	}
	facts[at+flagOffset] = 0
	if err := os.WriteFile(file, facts, 0o600); err != nil {
		return err
	}
	v, err := NewView()
	defer close(v)
	if err != nil {
		return err
	}
	compares := func() bool {
		return v.Inside(exec.Command("criu", "check", "--feature", "kcmp_epoll").Run) == nil
	}
	if !compares() || v.cover(kernelFacts, file) != nil || compares() {
		return errors.New("CRIU does not go by the false facts")
	}
	return nil
}
