package cli

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/dustin/go-humanize"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/validation"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/replacement"
)

// StoredPod is a pod that goes to the snapshot store, or comes from it.
type StoredPod struct {
	API             client.WithWatch
	Namespace, Name string
	// Timeout is the time allowed to store it, or to wait for its resume.
	Timeout  time.Duration
	Progress *Progress
}

// Snapshot stores the pod, and lets it run.
func (p StoredPod) Snapshot(ctx context.Context) error {
	status, err := p.ask(ctx, func(spec *v1alpha1.PodMigrationSpec) { spec.Store = v1alpha1.StoreSnapshot })
	if err == nil {
		p.Progress.line(fmt.Sprintf("podsnapshot.drover.dev/%s has pod %s, which paused for %d ms; %s was uploaded",
			status.Snapshot, p.Name, status.FrozenMilliseconds, humanize.IBytes(uint64(status.Source.UploadedBytes))))
	}
	return err
}

// Suspend returns once the pod has left its node.
func (p StoredPod) Suspend(ctx context.Context) error {
	status, err := p.ask(ctx, func(spec *v1alpha1.PodMigrationSpec) { spec.Store, spec.StepDown = v1alpha1.StoreSuspend, true })
	if err == nil {
		p.Progress.line(fmt.Sprintf("%s is suspended in podsnapshot.drover.dev/%s", p.Name, status.Snapshot))
	}
	return err
}

// Restore puts the state of a PodSnapshot in the place of the pod's own.
func (p StoredPod) Restore(ctx context.Context, snapshot string) error {
	name := snapshot[strings.LastIndex(snapshot, "/")+1:]
	if validation.IsDNS1123Subdomain(name) != nil {
		return BadInputf("--from takes the name of a PodSnapshot, not %q", snapshot)
	} else if err := requireObject(ctx, p.API, "--from", client.ObjectKey{Namespace: p.Namespace, Name: name}, &v1alpha1.PodSnapshot{}); err != nil {
		return err
	}
	status, err := p.ask(ctx, func(spec *v1alpha1.PodMigrationSpec) { spec.FromSnapshot = name })
	if err != nil {
		return err
	}
	return p.reportResume(status)
}

// Resume brings a suspended pod back.
func (p StoredPod) Resume(ctx context.Context) error {
	name, err := podName(p.Name)
	if err != nil {
		return err
	}
	if _, err := (Request{Strategy: string(v1alpha1.StrategyLive), Timeout: p.Timeout}).spec(); err != nil {
		return err
	}
	found, err := Find(ctx, p.API, p.Namespace, "pod/"+name)
	if _, none := errors.AsType[BadInput](err); err != nil && !none {
		return err
	}
	m := found.Migration
	pod := &corev1.Pod{}
	if err := p.API.Get(ctx, client.ObjectKey{Namespace: p.Namespace, Name: name}, pod); err != nil && m == nil || client.IgnoreNotFound(err) != nil {
		return orBadInput(err)
	} else if m == nil || !m.Status.InStore() || pod.UID != m.Status.TargetPodUID {
		return fmt.Errorf("pod %s is not suspended; to restore a snapshot in its place, name one of kubectl get podsnapshots with --from", name)
	}
	ctx, cancel := context.WithTimeoutCause(ctx, p.Timeout, fmt.Errorf("--timeout %v has passed", p.Timeout))
	defer cancel()
	before := pod.DeepCopy()
	replacement.Ungate(pod)
	if err := p.API.Patch(ctx, pod, client.StrategicMergeFrom(before)); err != nil {
		return err
	}
	failures := m.Status.Ledger.Storing.Failures
	p.Progress.Seen = append(p.Progress.Seen, m)
	status, err := followUntil(ctx, p.API, m, p.Progress.show, func(status *v1alpha1.PodMigrationStatus) bool {
		return status.Phase == v1alpha1.PhaseSuspended && status.Ledger.Storing.Failures > failures
	})
	if p.Progress.settle(); err != nil {
		return fmt.Errorf("stopped watching (%w), but the pod still resumes", err)
	}
	return p.reportResume(status)
}

func (p StoredPod) reportResume(status *v1alpha1.PodMigrationStatus) error {
	if status.Phase != v1alpha1.PhaseSucceeded {
		return fmt.Errorf("%s: %s", status.Reason, printable(status.Message))
	}
	p.Progress.line(fmt.Sprintf("%s has resumed on %s", status.TargetPod, status.TargetNode))
	return nil
}

// ask creates a migration, and follows it until it ends or waits for the user.
func (p StoredPod) ask(ctx context.Context, how func(*v1alpha1.PodMigrationSpec)) (*v1alpha1.PodMigrationStatus, error) {
	spec, err := Request{Strategy: string(v1alpha1.StrategyLive), Timeout: p.Timeout}.spec()
	if err != nil {
		return nil, err
	}
	if spec.PodName, err = podName(p.Name); err != nil {
		return nil, err
	}
	if how(&spec); spec.FromSnapshot == "" {
		if _, err := findPod(ctx, p.API, p.Namespace, p.Name); err != nil {
			return nil, err
		}
	}
	m, err := create(ctx, p.API, p.Namespace, spec)
	if err != nil {
		return nil, err
	}
	p.Progress.created("podmigration", m)
	status, err := followUntil(ctx, p.API, m, p.Progress.show, func(status *v1alpha1.PodMigrationStatus) bool {
		return status.Phase == v1alpha1.PhaseSuspended && (spec.FromSnapshot == "" || status.Ledger.Storing.Failures > 0)
	})
	return status, failure(ctx, p.API, m, status, err, p.Progress)
}
