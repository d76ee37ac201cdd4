package machine

import (
	"bufio"
	"context"
	"errors"
	"io"
	"os"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/checkpoint"
	"drover.dev/drover/checkpoint/memory"
	"drover.dev/drover/checkpoint/state"
	"drover.dev/drover/checkpoint/state/backlog"
	"drover.dev/drover/checkpoint/state/spool"
	"drover.dev/drover/kubelet-plugin/attempt"
	"drover.dev/drover/kubelet-plugin/attempt/journal"
	"drover.dev/drover/kubelet-plugin/budget"
	"drover.dev/drover/kubelet-plugin/depot"
	"drover.dev/drover/transfer"
)

// staging implements target.Staging.
type staging struct {
	node     string
	identity *transfer.Identity
	dir      folder
	space    space
	// folderOf finds that of another attempt of the same migration.
	folderOf  func(attempt int32) folder
	migration types.UID
	spares    *spares

	share *budget.Share
	// At most one of these receives.
	*checkpoint.Staging
	spool *spool.Spool
	// stored is an earlier attempt's spool.
	stored *spool.Spool
	// backlog is set for a standby that takes checkpoints. summary is that of the latest, unless the spool has it.
	backlog *backlog.Backlog
	summary attempt.Summary
	// removed are files that have no name any more.
	removed []*os.File
}

func (s *staging) Dir() string { return string(s.dir) }

func (s *staging) Reserve(ctx context.Context, m *v1alpha1.PodMigration, waiting func()) (err error) {
	measured := m.Status.CurrentSource()
	need := budget.Need{Staged: measured.MemoryBytes, Placed: measured.FileBytes, Memory: measured.MemoryBytes, Lasting: m.Spec.Standby != ""}
	if m.Status.Sequential {
		// The files are stored, and later put in their places.
		need.Staged += measured.FileBytes
	}
	if reusesMemory(m) {
		s.share, err = s.spares.give(metav1.GetControllerOfNoCopy(m).UID, s.dir, measured.StagedBytes(), need)
	} else if m.Renames() {
		err = s.spares.drop(metav1.GetControllerOfNoCopy(m).UID)
	}
	if err == nil && s.share == nil {
		s.share, err = s.space.now(ctx).Reserve(ctx, s.Dir(), measured.StagedBytes(), need, waiting)
	}
	if err != nil {
		return err
	}
	return s.dir.logInFullIf(m.Status.Ledger.Faults > 0)
}

func (s *staging) Open(replacement journal.Pod) error {
	pod := replacement.Checkpoint()
	trees, err := pod.Trees()
	if err != nil {
		return err
	}
	if s.Staging, err = checkpoint.NewStaging(pod.Containers, trees, s.Dir()); err != nil {
		return err
	}
	return errors.Join(s.KeepImagesInMemory(), s.ChargeTo(pod.Sandbox))
}

func (s *staging) Preload(ctx context.Context, replacement journal.Pod) error {
	return checkpoint.Preload(ctx, replacement.Checkpoint().Containers, s.Dir())
}

func (s *staging) OpenSpool() (err error) {
	s.spool, err = spool.New(s.dir.spool())
	return err
}

func (s *staging) OpenBacklog() (err error) {
	if s.backlog == nil {
		s.backlog, err = backlog.New(s.dir.backlog())
	}
	return err
}

func (s *staging) ApplyBacklog(ctx context.Context) (attempt.Summary, error) {
	if s.backlog == nil {
		return attempt.Summary{}, nil
	}
	err := s.backlog.Apply(func(part state.Part, r io.Reader) (err error) {
		if part != state.Summary() || s.spool != nil {
			return s.apply(ctx, part, r)
		}
		s.summary, err = attempt.ReadSummary(r)
		return err
	})
	if err != nil || s.spool == nil {
		return s.summary, err
	}
	return summaryIn(s.spool)
}

func (s *staging) Receive(ctx context.Context, part state.Part, r io.Reader) error {
	if s.backlog != nil {
		return budget.NameFullDisk(s.node, s.backlog.Receive(part, s.share.Staged(r)))
	}
	return s.apply(ctx, part, r)
}

func (s *staging) apply(ctx context.Context, part state.Part, r io.Reader) error {
	if s.spool != nil {
		return budget.NameFullDisk(s.node, s.spool.Receive(part, s.share.Staged(r)))
	}
	charged := s.share.Staged
	if part.Kind == state.KindFiles {
		charged = s.share.Placed
	}
	// Each charge measures the disks, and a stream is read in small pieces.
	const chargedAtOnce = 64 << 10
	return budget.NameFullDisk(s.node, s.Staging.Receive(ctx, part, bufio.NewReaderSize(charged(r), chargedAtOnce)))
}

func (s *staging) Seal() error {
	if _, err := summaryIn(s.spool); err != nil {
		return err
	}
	return s.spool.Seal()
}

func summaryIn(stored *spool.Spool) (attempt.Summary, error) {
	file, err := stored.Open(state.Summary())
	if err != nil {
		return attempt.Summary{}, err
	}
	defer func() { _ = file.Close() }()
	return attempt.ReadSummary(file)
}

func (s *staging) Download(ctx context.Context, access v1alpha1.StoreAccess, waiting func()) error {
	from := &depot.Depot{Access: access, Identity: s.identity, Spool: s.dir.spool()}
	defer func() { _ = from.Close() }()
	return from.Download(ctx, func(bytes int64) (err error) {
		need := budget.Need{Staged: bytes, Placed: max(bytes-access.MemoryBytes, 0), Memory: access.MemoryBytes}
		s.share, err = s.space.now(ctx).Reserve(ctx, s.Dir(), bytes, need, waiting)
		return err
	})
}

func (s *staging) OpenStored(number int32) (_ attempt.Summary, err error) {
	s.stored, err = spool.Open(s.folderOf(number).spool())
	if err := errors.Join(err, s.dir.logInFullIf(s.dir != s.folderOf(number+1) && s.dir != s.folderOf(number))); err != nil {
		return attempt.Summary{}, err
	}
	return summaryIn(s.stored)
}

func (s *staging) Replay(ctx context.Context) error {
	return s.stored.Replay(ctx, s.Staging, state.Summary())
}

func (s *staging) KeepSpare() error {
	if s.share == nil {
		return nil // The agent has restarted.
	}
	err := s.spares.keep(s.migration, s.dir, s.share)
	if err == nil {
		s.share = nil
	}
	return err
}

func (s *staging) DropSpare() error { return s.spares.drop(s.migration) }

// Remove keeps the memory's files open, since a disk can take seconds to free them.
func (s *staging) Remove() (err error) {
	s.removed = append(s.removed, memory.OpenPages(s.Dir())...)
	if s.Staging != nil {
		err, s.Staging = s.Close(), nil
	}
	return errors.Join(err, checkpoint.RemoveWorkDir(s.Dir()))
}

func (s *staging) Free() {
	for _, file := range s.removed {
		_ = file.Close()
	}
	s.removed = nil
	s.share.Release()
}
