package pager

import (
	"fmt"
	"io"
	"os"

	"drover.dev/drover/checkpoint/memory"
)

// settle readies a restored, frozen process to run.
func (s *space) settle(pid int, own threads) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.pid, s.threads = pid, own
	if err := s.catchUp(); err != nil {
		return err
	}
	if err := descriptors.with(s.overwritePresent); err != nil {
		return err
	}
	for {
		wanted, _ := s.lacking.split(extents{s.command})
		if len(wanted) == 0 {
			return nil
		}
		if err := s.fetch(clip(wanted[0], wanted[0].Address, wanted[0].Address+loadPages*pageSize)); err != nil {
			return err
		}
	}
}

// overwritePresent writes the lacking pages for which the process has some other page, and would never
// fault. CRIU leaves a child those with which it filled a locked mapping of the parent.
func (s *space) overwritePresent() error {
	present, err := memory.Resident(s.pid)
	if err != nil {
		return err
	}
	stale, lacking := s.lacking.split(present)
	if len(stale) == 0 {
		return nil
	}
	mem, err := os.OpenFile(fmt.Sprintf("/proc/%d/mem", s.pid), os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	defer func() { _ = mem.Close() }()
	for _, e := range stale {
		if _, err := io.CopyBuffer(io.NewOffsetWriter(mem, int64(e.Address)), io.NewSectionReader(s.staged.pages, int64(e.Offset), int64(e.Length)), s.buffer); err != nil {
			return fmt.Errorf("write the page at %#x: %w", e.Address, err)
		}
	}
	s.lacking = lacking
	return nil
}
