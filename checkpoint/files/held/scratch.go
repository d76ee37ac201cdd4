package held

import "time"

// scratchFolders are where both a dump and a restore make a folder for a moment.
var scratchFolders = []string{"/", "/tmp"}

func (s *surveying) noteScratchTimes() {
	s.notes.Modified = map[string]time.Time{}
	for _, folder := range scratchFolders {
		if st, err := s.view.stat(folder); err == nil {
			s.notes.Modified[folder] = time.Unix(st.Mtime.Sec, int64(st.Mtime.Nsec))
		}
	}
}

// keepScratchTimes takes the times from the notes, since those that arrived are the dump's.
func (c *arriving) keepScratchTimes() {
	for _, folder := range scratchFolders {
		s, err := c.inTree(folder)
		if err != nil {
			continue
		}
		c.keepTime(s)
		_, exists := c.modified[s]
		if was, noted := c.notes.Modified[folder]; noted && exists {
			c.modified[s] = was
		}
	}
}
