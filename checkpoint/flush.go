package checkpoint

import (
	"errors"
	"fmt"
	"os"
	"slices"

	"golang.org/x/sys/unix"
)

// Flush writes out what the node has cached of the file systems that the pod's
// containers mount at the given paths, by container name. Another node that mounts
// them then sees all that the pod wrote, also through a mapping.
func (p Pod) Flush(mountPoints map[string][]string) error {
	for _, c := range p.Containers {
		if len(mountPoints[c.Name]) == 0 {
			continue
		}
		spec, err := c.Bundle.Spec()
		if err != nil {
			return err
		}
		for _, m := range spec.Mounts {
			if !slices.Contains(mountPoints[c.Name], m.Destination) {
				continue
			}
			// A subPath can be a FIFO.
			file, err := os.OpenFile(m.Source, os.O_RDONLY|unix.O_NONBLOCK, 0)
			if err == nil {
				err = errors.Join(unix.Syncfs(int(file.Fd())), file.Close())
			}
			if err != nil {
				return fmt.Errorf("flush the volume at %s: %w", m.Destination, err)
			}
		}
	}
	return nil
}
