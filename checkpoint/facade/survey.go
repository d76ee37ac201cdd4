package facade

import (
	"fmt"
	"path/filepath"
	"strings"

	"drover.dev/drover/checkpoint/bundle"
	"drover.dev/drover/checkpoint/criu/image"
	"drover.dev/drover/checkpoint/facade/hook"
	"drover.dev/drover/checkpoint/proc"
)

// Need is a reason why a container would go wrong without the facade.
type Need int

// The needs that a survey recognises.
const (
	NeedFileIdentity Need = iota
	NeedStartTime
)

// Survey is what a container has been told. It is exact if that was frozen.
type Survey struct {
	// table is that of the pod's last move.
	table hook.Table
	notes notes
	seen  map[hook.Identity]bool
	// folders are those that have been read from.
	folders []openFolder
	needs   map[Need]string
}

// process is one under survey.
type process struct {
	innerPid int
	proc.Stat
	descriptors []proc.OpenFile
}

// Take changes nothing, and may run beside CRIU's dump. Close the result.
func Take(sandbox bundle.Bundle, listed proc.Tables) (*Survey, error) {
	table, err := tableOf(sandbox)
	if err != nil {
		return nil, err
	}
	s := &Survey{
		table: table, seen: map[hook.Identity]bool{}, needs: map[Need]string{},
		notes: notes{Version: notesVersion, Threads: map[int]hook.Thread{}, Processes: map[int]hook.Process{}},
	}
	if err := s.surveyProcesses(listed); err != nil {
		s.Close()
		return nil, err
	}
	return s, nil
}

func (s *Survey) surveyProcesses(listed proc.Tables) error {
	var processes []process
	parents := map[int]bool{}
	for _, pid := range listed.Pids() {
		stat, innerPid, err := describe(pid, proc.StatOf)
		p := process{innerPid, stat, listed[pid]}
		if proc.Gone(err) {
			continue
		} else if err != nil {
			return err
		}
		processes, parents[p.PPID] = append(processes, p), true
	}
	if len(processes) == 0 {
		return nil
	}
	clock, err := s.clockOf(processes[0].PID)
	for _, p := range processes {
		if err == nil || proc.Gone(err) {
			err = s.surveyProcess(p, clock, parents[p.PID])
		}
	}
	if proc.Gone(err) {
		return nil
	}
	return err
}

func (s *Survey) surveyProcess(p process, clock clock, hasChildren bool) error {
	mappings, err := proc.Mappings(p.PID)
	if err != nil {
		return err
	}
	for _, m := range mappings {
		if strings.Contains(m.Pathname, "/_psutil_linux") || hasChildren && strings.Contains(m.Pathname, "/libjvm.so") {
			s.need(p, NeedStartTime, "knows processes by their start times")
		}
	}
	if err := s.noteTimes(p, clock); err != nil {
		return err
	}
	return s.noteFiles(p, mappings)
}

func describe(id int, statOf func(int) (proc.Stat, error)) (stat proc.Stat, innerID int, err error) {
	if stat, err = statOf(id); err != nil {
		return stat, 0, err
	}
	status, err := proc.StatusOf(id)
	return stat, status.InnerID(), err
}

func (s *Survey) need(p process, need Need, what string) {
	if s.needs[need] == "" {
		s.needs[need] = fmt.Sprintf("process %d (%s) %s", p.innerPid, p.Comm, what)
	}
}

// Evidence names a process that has the need, and why. It is empty if none has.
func (s *Survey) Evidence(need Need) string { return s.needs[need] }

// Write completes the survey of a frozen container, and puts it among its images. No dump may be reading descriptors.
// A target without the facade fails with the reliance, unless that is empty.
func (s *Survey) Write(images image.Dir, reliance string) error {
	s.notes.Reliance = reliance
	for _, folder := range s.folders {
		remaining, err := folder.remaining(s.table)
		if err != nil {
			return fmt.Errorf("list the folder that process %d has open: %w", folder.innerPid, err)
		}
		s.notes.Listings = append(s.notes.Listings, listing{folder.innerPid, folder.fd, remaining})
	}
	if s.notes.entries() > MaxEntries {
		return fmt.Errorf("it is listing folders that have over %d entries to go", MaxEntries)
	}
	return format.Save(filepath.Join(string(images), notesFile), &s.notes)
}

// Close releases the survey.
func (s *Survey) Close() { s.table.Close() }
