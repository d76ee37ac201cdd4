package machine

import (
	"errors"
	"os"
	"path/filepath"
	"sync"

	"k8s.io/apimachinery/pkg/types"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/checkpoint/memory"
	"drover.dev/drover/kubelet-plugin/budget"
)

const spareSuffix = ".spare"

// spares holds the page files of interim pods between their two moves, by the first's PodMigration.
// They only save time, so none is in the journal or outlasts the agent.
type spares struct {
	stagingDir string
	// shares holds the *budget.Share of each. Whoever removes one from it has the folder.
	shares sync.Map
}

// reusesMemory is false for a sequential move, whose checkpoint must be whole.
func reusesMemory(m *v1alpha1.PodMigration) bool { return m.Renames() && !m.Status.Sequential }

func (s *spares) dir(first types.UID) string {
	return filepath.Join(s.stagingDir, string(first)+spareSuffix)
}

// keep takes them from an attempt's folder. Unless it fails, it also takes the attempt's share.
func (s *spares) keep(first types.UID, from folder, share *budget.Share) error {
	if err := memory.SetAside(string(from), s.dir(first)); err != nil {
		return errors.Join(err, os.RemoveAll(s.dir(first)))
	}
	share.Linger(s.dir(first))
	s.shares.Store(first, share)
	return nil
}

// give moves them, if they are still there, to the folder of an attempt that has staged nothing yet.
func (s *spares) give(first types.UID, to folder) error {
	return s.giveUp(first, func(dir string) error {
		containers, err := os.ReadDir(dir)
		err = errors.Join(err, os.MkdirAll(string(to), 0o700))
		for _, container := range containers {
			err = errors.Join(err, os.Rename(filepath.Join(dir, container.Name()), filepath.Join(string(to), container.Name())))
		}
		return err
	})
}

func (s *spares) drop(first types.UID) error {
	return s.giveUp(first, func(string) error { return nil })
}

func (s *spares) giveUp(first types.UID, lastUse func(dir string) error) error {
	share, kept := s.shares.LoadAndDelete(first)
	if !kept {
		return nil
	}
	defer share.(*budget.Share).Release()
	return errors.Join(lastUse(s.dir(first)), os.RemoveAll(s.dir(first)))
}

// RemoveSpares removes those of an earlier agent. It comes before any attempt.
func (m *Machine) RemoveSpares() error {
	folders, err := os.ReadDir(m.StagingDir)
	for _, folder := range folders {
		if filepath.Ext(folder.Name()) == spareSuffix {
			err = errors.Join(err, os.RemoveAll(filepath.Join(m.StagingDir, folder.Name())))
		}
	}
	return err
}
