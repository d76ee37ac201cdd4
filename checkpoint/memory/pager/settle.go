package pager

import "drover.dev/drover/checkpoint/memory"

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
		wanted, _ := s.lacking.Split(memory.Extents{s.command})
		if len(wanted) == 0 {
			return nil
		}
		if err := s.fetch(wanted[0].Clip(wanted[0].Address, wanted[0].Address+loadPages*pageSize)); err != nil {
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
	stale, lacking := s.lacking.Split(present)
	if err := stale.CopyInto(s.pid, s.staged.pages, s.buffer); err != nil {
		return err
	}
	s.lacking = lacking
	return nil
}
