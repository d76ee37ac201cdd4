package simulation

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"slices"
	"strconv"

	"drover.dev/drover/checkpoint/state"
	"drover.dev/drover/kubelet-plugin/source"
)

// snapshot holds, for each part of a pod, the last step in which the program had run when that part was read.
type snapshot map[state.Part]int

var (
	filesPart = state.Part{Kind: state.KindFiles, Name: "root"}
	// volumePart is not sent: both nodes mount it.
	volumePart = state.Part{Kind: state.KindFiles, Name: "volume"}
)

func (w *world) partsOf(kind state.Kind) (parts []state.Part) {
	for _, name := range containerNames[:w.containers] {
		parts = append(parts, state.Part{Kind: kind, Name: name})
	}
	return parts
}

// moment reports whether all parts are there, and of the same one.
func (w *world) moment(s snapshot) (moment int, whole bool) {
	all := slices.Concat(w.partsOf(state.KindMemory), w.partsOf(state.KindImages), []state.Part{volumePart})
	return s[filesPart], s[filesPart] != 0 && !slices.ContainsFunc(all, func(part state.Part) bool { return s[part] != s[filesPart] })
}

func send(ctx context.Context, to state.Sink, moment int, parts ...state.Part) error {
	for _, part := range parts {
		if err := to(ctx, part, func(w io.Writer) error { _, err := fmt.Fprint(w, moment); return err }); err != nil {
			return err
		}
	}
	return nil
}

// passes holds the last pass over each part, as it came.
type passes map[state.Part][]byte

func (p passes) snapshot() snapshot {
	s := snapshot{}
	for part, pass := range p {
		s[part], _ = strconv.Atoi(string(pass))
	}
	return s
}

// folder is an attempt's on one node.
type folder struct {
	staged, spooled passes
	sealed          bool
	// dumped is the moment of the images.
	dumped int
}

func (n *node) folder(attempt int32) *folder {
	if n.folders[attempt] == nil {
		n.folders[attempt] = &folder{staged: passes{}, spooled: passes{}}
	}
	return n.folders[attempt]
}

// disk is an attempt's source.Disk and source.Spool.
type disk struct {
	*agent
	attempt int32
}

func (d disk) NewSpool() (source.Spool, error) { return d, d.RemoveSpool() }

func (d disk) RemoveSpool() error {
	return d.change("empty the spool", func() { f := d.node.folder(d.attempt); f.spooled, f.sealed = passes{}, false })
}

func (d disk) Tee(sink state.Sink) state.Sink {
	return func(ctx context.Context, part state.Part, write func(io.Writer) error) error {
		var pass bytes.Buffer
		if err := sink(ctx, part, func(w io.Writer) error { return write(io.MultiWriter(w, &pass)) }); err != nil {
			return err
		}
		return d.change("spool a part", func() { d.node.folder(d.attempt).spooled[part] = pass.Bytes() })
	}
}

func (d disk) Seal() error {
	return d.change("seal the spool", func() { d.node.folder(d.attempt).sealed, d.salvaged = true, d.salvaged || d.deletedForCommit })
}

func (disk) Bloated() bool { return false }

func (disk) Unchanged() func(string, int64, int64) bool { return nil }

func (d disk) Sealed() bool {
	return d.node.folders[d.attempt] != nil && d.node.folders[d.attempt].sealed
}

func (d disk) RemoveArchives() error { return nil }

func (disk) Free() {}

func (d disk) Remove() error {
	return d.change("remove its folder", func() { delete(d.node.folders, d.attempt) })
}
