package target

import (
	"context"
	"sync/atomic"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/log"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/kubelet-plugin/attempt"
	"drover.dev/drover/kubelet-plugin/attempt/commit"
	"drover.dev/drover/kubelet-plugin/attempt/journal"
)

// sourceSilence is how long a source must have been silent before the controller's word resumes its checkpoint. A
// node can be declared out of service, and have lost only the API server.
const sourceSilence = 6 * time.Second

// standby keeps a whole checkpoint of a pod that runs on, and restores that if "go" comes before anything newer is whole.
type standby struct {
	*decision
	intake *intake
	// periodic means that there are to be checkpoints. It is set before the source can call.
	periodic bool
	// taking ends with the verdict, or when the checkpoint is to be restored.
	taking     context.Context
	stopTaking context.CancelFunc
	heardAt    atomic.Pointer[time.Time]
	// preloading ends before the pause, which needs the disk for the journal.
	preloading     context.Context
	stopPreloading context.CancelFunc

	// intake.receiving guards these. takenAt is by this node's clock, and zero until there is a checkpoint.
	summary attempt.Summary
	takenAt time.Time
}

func (s *standby) Taking() context.Context { return s.taking }

func (s *standby) Pulse() { s.heardAt.Store(new(time.Now())) }

func (s *standby) sourceLives() bool {
	heard := s.heardAt.Load()
	return heard != nil && time.Since(*heard) < sourceSilence
}

// preload uses the time from a move's call to its pause. The node has long since dropped the memory from its cache.
func (s *standby) preload() {
	if s.Await(s.preloading, func(m *v1alpha1.PodMigration) bool { return !m.StandsBy() }) == nil {
		return
	}
	s.preloadUntil(s.preloading)
}

// preloadRest keeps ahead of the loader, which has a single reader, if the pause has cut preload short.
func (s *standby) preloadRest() (stop func()) {
	ctx, stop := context.WithCancel(s.lifetime)
	if m := s.Current(); m != nil && m.Spec.Standby != "" {
		go s.preloadUntil(ctx)
	}
	return stop
}

func (s *standby) preloadUntil(ctx context.Context) {
	if err := s.Staging.Preload(ctx, s.snapshot().Pod); err != nil && ctx.Err() == nil {
		log.FromContext(s.lifetime).Info("The standby's memory is read only as it is loaded", "cause", err)
	}
}

func (s *standby) Mark(_ context.Context, checkpoint bool) (err error) {
	arrived := time.Now()
	defer s.intake.receiving.Take()()
	if err := s.intake.accepting(); err != nil || !s.periodic {
		return err
	} else if !checkpoint {
		return s.Staging.OpenBacklog()
	}
	s.heardAt.Store(&arrived)
	// Once begun, this is not cut short for a failover.
	if s.summary, err = s.Staging.ApplyBacklog(s.undecided); err != nil {
		s.step(commit.TargetGivesUp, v1alpha1.ProblemOf(err, v1alpha1.ReasonNodeError))
		return err
	}
	s.takenAt = arrived
	return nil
}

// failOver restores or seals the checkpoint, if there is one and nothing newer is whole.
func (s *standby) failOver() {
	if !s.periodic || s.snapshot().Target != commit.TargetWaiting {
		return
	}
	s.stopTaking()
	defer s.intake.receiving.Take()()
	if s.takenAt.IsZero() || s.snapshot().Target != commit.TargetWaiting {
		return
	}
	log.FromContext(s.lifetime).Info("The pod goes on from its standby's checkpoint", "checkpointAt", s.summary.FrozenAt)
	if err := s.takeOver(); err != nil {
		s.step(commit.TargetGivesUp, v1alpha1.ProblemOf(err, v1alpha1.ReasonRestoreFailed))
	}
}

func (s *standby) takeOver() error {
	silentSince := *s.heardAt.Load()
	err := s.update(func(record *journal.Record) {
		record.FrozenAt = silentSince
		record.Failover = &v1alpha1.Failover{CheckpointAt: metav1.NewTime(s.summary.FrozenAt), LostMilliseconds: silentSince.Sub(s.takenAt).Milliseconds()}
	})
	if err == nil && s.intake.purpose == forRestoring {
		if err = s.intake.adopt(s.summary.Introduction()); err == nil {
			err = s.Network.Inherit(s.undecided, s.summary.Connections)
		}
	}
	if err != nil {
		return err
	}
	return s.intake.complete()
}
