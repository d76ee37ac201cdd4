package held

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
)

// The node writes a few single files anew for each pod, and a program may then
// write to them too. What it wrote is carried, and the rest is the new pod's.

const hostsFile = "etc-hosts"

// noteEdits takes down a file's content if the program may have had a hand in it.
func (s *surveying) noteEdits(m mount) error {
	if m.origin != fromTerminationLog && (m.origin != fromSandbox || !s.mayBeEdited(m)) {
		return nil
	}
	content, err := s.readContent(m.source)
	if errors.Is(err, errTooMuchContent) {
		s.refuseMount("has over %d bytes in %s and the like", maxContentBytes, m.point)
		return nil
	}
	s.notes.Edited[m.point] = content
	return err
}

// mayBeEdited rests on containerd writing a sandbox's files before its bundle. The
// kubelet writes the hosts file whenever it starts a container.
func (s *surveying) mayBeEdited(m mount) bool {
	if filepath.Base(m.source) == hostsFile {
		return true
	}
	sandbox := s.bundle.Sibling(filepath.Base(filepath.Dir(m.source)))
	made, errMade := os.Stat(sandbox.File("config.json"))
	file, errFile := os.Stat(m.source)
	return errMade == nil && errFile == nil && file.ModTime().After(made.ModTime())
}

func (c *arriving) applyEdits() error {
	for point, content := range c.notes.Edited {
		m := c.layout.at(point)
		if m.origin != fromTerminationLog && m.origin != fromSandbox {
			return fmt.Errorf("%q is not a file that the node writes for the pod", point)
		}
		if filepath.Base(m.source) == hostsFile {
			own, err := os.ReadFile(m.source)
			if err != nil {
				return err
			}
			content = []byte(mergeHosts(string(own), string(content)))
		}
		if err := os.WriteFile(m.source, content, 0o600); err != nil {
			return err
		}
	}
	return nil
}

// mergeHosts adds to the new pod's hosts file the old pod's lines for other names.
func mergeHosts(own, old string) string {
	names := func(line string) string {
		fields := strings.Fields(line)
		return strings.Join(fields[min(1, len(fields)):], " ")
	}
	known := map[string]bool{"": true}
	for line := range strings.Lines(own) {
		known[names(line)] = true
	}
	var merged strings.Builder
	merged.WriteString(own)
	for line := range strings.Lines(old) {
		if !known[names(line)] {
			merged.WriteString(strings.TrimSuffix(line, "\n") + "\n")
		}
	}
	return merged.String()
}
