package machine

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"sync"

	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/log"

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

// give moves them to the folder of an attempt that has staged nothing yet, and returns their share for it. That is
// nil if they have gone, or go now because the attempt would have to wait for room.
func (s *spares) give(first types.UID, to folder, bytes int64, need budget.Need) (*budget.Share, error) {
	share, dir := s.take(first), s.dir(first)
	if share == nil {
		return nil, nil
	}
	passed, err := share.PassOn(string(to), bytes, need, func() error {
		containers, err := os.ReadDir(dir)
		err = errors.Join(err, os.MkdirAll(string(to), 0o700))
		for _, container := range containers {
			err = errors.Join(err, os.Rename(filepath.Join(dir, container.Name()), filepath.Join(string(to), container.Name())))
		}
		return err
	})
	if err = errors.Join(err, os.RemoveAll(dir)); passed {
		return share, err
	}
	share.Release()
	return nil, err
}

func (s *spares) drop(first types.UID) error {
	share := s.take(first)
	if share == nil {
		return nil
	}
	defer share.Release()
	return os.RemoveAll(s.dir(first))
}

func (s *spares) take(first types.UID) *budget.Share {
	kept, _ := s.shares.LoadAndDelete(first)
	share, _ := kept.(*budget.Share)
	return share
}

// RemoveSpares comes before any attempt. It leaves the slow part to the background, since a pod may be waiting for its thaw.
func (m *Machine) RemoveSpares(ctx context.Context) {
	folders, _ := os.ReadDir(m.StagingDir)
	go func() {
		for _, folder := range folders {
			if filepath.Ext(folder.Name()) != spareSuffix {
				continue
			}
			if err := os.RemoveAll(filepath.Join(m.StagingDir, folder.Name())); err != nil {
				log.FromContext(ctx).Error(err, "Failed to remove the page files of an interim pod")
			}
		}
	}()
}
