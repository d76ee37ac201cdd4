package held

import (
	"errors"
	"fmt"
	"io"
	"os"
	"strings"

	"github.com/moby/sys/mountinfo"

	"drover.dev/drover/checkpoint/bundle"
	"drover.dev/drover/checkpoint/criu"
	"drover.dev/drover/checkpoint/criu/fixups"
	"drover.dev/drover/checkpoint/files"
	"drover.dev/drover/checkpoint/proc"
	"drover.dev/drover/checkpoint/proc/reach"
	"drover.dev/drover/internal/errclass"
)

const deletedSuffix = " (deleted)"

// Surveyor surveys one container, again and again. It remembers where it found
// watched files, so that a survey inside the pause seldom has to search.
type Surveyor struct {
	name   string
	bundle bundle.Bundle
	trees  map[string]files.Tree

	layout layout
	// ownOptions means that the container is on Drover's runtime. Others may be dumped through
	// the kubelet's API, which takes no CRIU options.
	ownOptions bool
	watched    map[fixups.Inode]string
}

// NewSurveyor takes the trees of the container's pod.
func NewSurveyor(name string, b bundle.Bundle, trees map[string]files.Tree) *Surveyor {
	return &Surveyor{name: name, bundle: b, trees: trees, watched: map[fixups.Inode]string{}}
}

// Survey is what a container held at one moment. It is exact if that was frozen.
type Survey struct {
	// Problems names what cannot move.
	Problems []errclass.Error
	// Unlinked holds, by tree, the files without a name that must travel with it.
	Unlinked      map[string][]files.Unlinked
	UnlinkedBytes int64
	// Ghosts holds the files without a name that CRIU carries, in this container's images alone.
	Ghosts map[files.FileID]Ghost

	notes notes
}

// Ghost is a removed file, with the class to give if it turns out that it cannot move.
type Ghost struct {
	Name  string
	Class errclass.Class
}

// WriteNotes writes what Arrival.ReadNotes reads.
func (s *Survey) WriteNotes(w io.Writer) error { return format.Write(w, &s.notes) }

// surveying is a survey under way.
type surveying struct {
	*Surveyor
	*Survey
	view         *view
	seen         map[heldFile]bool
	contentBytes int
	watchers     map[fixups.Inode]watcher
	// removed holds the open files that have no name now.
	removed map[fixups.Inode]removedFile
	folders map[uint32]*mountinfo.Info
}

type removedFile struct {
	lastName string
	isFolder bool
}

type heldFile struct {
	mountID, inode uint64
}

// Take surveys the container's processes.
func (s *Surveyor) Take(tables proc.Tables) (*Survey, error) {
	if s.layout == nil {
		spec, err := s.bundle.Spec()
		if err != nil {
			return nil, err
		}
		if s.layout, err = readLayout(s.bundle, spec, s.trees); err != nil {
			return nil, err
		}
		s.ownOptions = criu.Adopted(s.bundle, spec)
	}
	initPid, err := s.bundle.Pid()
	if err != nil {
		return nil, err
	}
	view, err := openView(initPid)
	if err != nil {
		return nil, err
	}
	defer view.close()

	survey := &Survey{Unlinked: map[string][]files.Unlinked{}, Ghosts: map[files.FileID]Ghost{}, notes: notes{Version: notesVersion}}
	now := &surveying{
		Surveyor: s, Survey: survey, view: view,
		seen: map[heldFile]bool{}, watchers: map[fixups.Inode]watcher{}, removed: map[fixups.Inode]removedFile{}, folders: map[uint32]*mountinfo.Info{},
	}
	// Queues come first, since what follows can add to them.
	var held []link
	for _, pid := range tables.Pids() {
		links, err := now.listLinks(pid, tables[pid])
		if err != nil && !proc.Gone(err) {
			return nil, err
		}
		held = append(held, links...)
	}
	if err := now.noteMounts(); err != nil {
		return nil, err
	}
	for _, l := range held {
		if err := now.noteLink(l); err != nil && !proc.Gone(err) {
			return nil, fmt.Errorf("inspect %q: %w", l.name, err)
		}
	}
	now.noteWatches()
	now.noteScratchTimes()
	return survey, nil
}

func (s *surveying) refuse(class errclass.Class, pid int, format string, args ...any) {
	s.Problems = append(s.Problems, *class.Errorf("%s in container %s %s", reach.Title(pid), s.name, fmt.Sprintf(format, args...)))
}

// link is one of a process's links in /proc.
type link struct {
	pid int
	// path is the link's own, and name what it reads.
	path, name string
}

// needsNote reports whether CRIU might not find a file on the target by its name.
func (s *surveying) needsNote(name string) bool {
	return strings.HasPrefix(name, "/") && (strings.HasSuffix(name, deletedSuffix) || s.layout.at(name).origin == fromVolume)
}

// listLinks returns the links that need a note, and takes down the inotify instances.
func (s *surveying) listLinks(pid int, table []proc.OpenFile) ([]link, error) {
	maps, err := proc.Mappings(pid)
	if err != nil {
		return nil, err
	}
	var links []link
	follow := func(format string, args ...any) {
		path := fmt.Sprintf("/proc/%d/", pid) + fmt.Sprintf(format, args...)
		name, _ := os.Readlink(path) // It may have been closed.
		if s.needsNote(name) {
			links = append(links, link{pid, path, name})
		}
	}
	for _, file := range table {
		if s.needsNote(file.Name) {
			links = append(links, link{pid, proc.Link(pid, file.Fd), file.Name})
		} else if file.Name == inotifyLink {
			if err := s.listWatches(pid, file.Fd); err != nil && !proc.Gone(err) {
				return nil, err
			}
		}
	}
	for _, m := range maps {
		if s.needsNote(m.Pathname) {
			follow("map_files/%x-%x", m.StartAddr, m.EndAddr)
		}
	}
	follow("exe")
	follow("cwd")
	follow("root")
	return links, nil
}

// Prime tells the dump that is about to start in dir what CRIU cannot find out itself.
func (s *Surveyor) Prime(survey *Survey, dir criu.Dir) error {
	if !s.ownOptions {
		return nil
	}
	var options []string
	for _, n := range survey.notes.Nameless {
		options = append(options, "external "+n.key())
	}
	watched := map[fixups.Inode]string{}
	for _, w := range survey.notes.Watches {
		watched[w.ID] = w.Path
	}
	return errors.Join(criu.AddOptions(s.bundle, options), fixups.WriteWatchPaths(string(dir), watched))
}
