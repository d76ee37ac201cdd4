package machine

import (
	"context"
	"errors"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"drover.dev/drover/api/allow"
	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/checkpoint"
	"drover.dev/drover/checkpoint/criu"
	"drover.dev/drover/checkpoint/files"
	"drover.dev/drover/checkpoint/preflight"
	"drover.dev/drover/controller/replacement"
	"drover.dev/drover/internal/errclass"
	"drover.dev/drover/kubelet-plugin/attempt"
	"drover.dev/drover/kubelet-plugin/attempt/journal"
	"drover.dev/drover/kubelet-plugin/inspections"
	"drover.dev/drover/kubelet-plugin/node"
	"drover.dev/drover/kubelet-plugin/source"
)

const (
	// execPatience is how long an exec is given to end, beyond the probes' own time.
	execPatience     = 3 * time.Second
	execPollInterval = 50 * time.Millisecond
	// kubeletRate is how many bytes a second a dry run expects of the Kubelet engine, which copies all inside the pause.
	kubeletRate = 64 << 20
)

var engineOfShim = map[string]v1alpha1.Engine{
	"containerd-shim-drover-v2": v1alpha1.EngineCRIU,
	"containerd-shim-runc-v2":   v1alpha1.EngineRunc,
}

// Preflight implements source.Machine.
func (m *Machine) Preflight(ctx context.Context, handle attempt.Handle, migration *v1alpha1.PodMigration) v1alpha1.SourceReport {
	wanted, cancel := context.WithCancel(ctx)
	defer cancel()
	go func() {
		handle.Await(wanted, func(*v1alpha1.PodMigration) bool { return false })
		cancel()
	}()
	report := v1alpha1.SourceReport{Attempt: handle.Number, State: v1alpha1.SourceChecked}
	var findings preflight.Findings
	var names files.Tally
	err := m.inspections.Run(wanted, inspections.Job{
		DryRun: migration.Spec.DryRun, Progress: names.Names,
		Inspect: func() (err error) {
			findings, err = m.inspectSource(wanted, migration, &report, &names)
			return err
		},
		Beat: func(count int32, queued bool) {
			_ = attempt.PublishOnce(ctx, handle, v1alpha1.SourceReport{Attempt: handle.Number, Beats: count, Queued: queued})
		},
	})
	report.MemoryBytes, report.FileBytes, report.Reliances = findings.MemoryBytes, findings.FileBytes, source.Reliances(findings)
	for _, problem := range findings.Problems {
		report.Problems = append(report.Problems, *v1alpha1.ProblemOf(&problem, ""))
	}
	if err != nil {
		report.Problems = []v1alpha1.Problem{*v1alpha1.ProblemOf(err, v1alpha1.ReasonNodeError)}
	}
	if len(report.Problems) > 0 {
		report.State, report.CleanedUp = v1alpha1.SourceRefused, true
	}
	return report
}

func (m *Machine) inspectSource(ctx context.Context, migration *v1alpha1.PodMigration, report *v1alpha1.SourceReport, names *files.Tally) (preflight.Findings, error) {
	object, pod, engine, err := m.Find(ctx, migration)
	if err != nil {
		return preflight.Findings{}, err
	}
	report.Engine = engine
	if report.Images, err = m.Runtime.Images(ctx, object, pod); err != nil {
		return preflight.Findings{}, err
	}
	if report.HookMounts, err = node.HookMounts(pod); err != nil {
		return preflight.Findings{}, err
	}
	if report.SELinuxLabels, err = hasSELinuxLabels(pod); err != nil {
		return preflight.Findings{}, err
	}
	findings, err := inspectRunning(ctx, object, pod)
	if err != nil || findings.Untouchable {
		return findings, err
	}
	if engine.OnStockRuntime() {
		missing, err := m.kubeletEngine().MissingOptions()
		if err != nil {
			return findings, err
		}
		if len(missing) > 0 {
			findings.Add(errclass.NeedsDroverRuntime, "%s on the node lacks: %s", criu.RuncConfig, strings.Join(missing, ", "))
		}
	}
	if engine.OnStockRuntime() && !allow.Of(object.Annotations).Has(allow.OtherRuntime) {
		if own, err := m.Runtime.OwnSetup(ctx, pod.Sandbox); err != nil {
			return findings, err
		} else if own != "" {
			findings.Add(errclass.Class(v1alpha1.ReasonUnsupportedRuntime), "%s, and a moved pod runs on Drover's runtime, which has not (%s)", own, allow.OtherRuntime.Hint())
		}
	}
	if report.APIClient, err = callsAPI(pod); err != nil {
		return findings, err
	}
	// A stored pod keeps only an address that it knows, since that is withheld from others for days.
	ledger := &migration.Status.Ledger
	report.Addresses, err = planAddresses(ctx, m.Addresses, object, pod, ledger.Sequence.KeepName && ledger.Storing.Mode == "")
	if err == nil && ledger.Storing.Mode == v1alpha1.StoreSnapshot {
		report.Addresses, err = v1alpha1.AddressPlan{}, addressOutlasted(object, pod)
	}
	if refusal, refused := errors.AsType[*v1alpha1.Problem](err); refused {
		findings.Add(errclass.Class(refusal.Reason), "%s", refusal.Message)
	} else if err != nil {
		return findings, err
	}
	if migration.Spec.DryRun {
		if report.Connections, err = m.Keeper.Predict(ctx, attempt.IDOf(migration), pod, migration.Terms().Connections); err != nil {
			return findings, err
		}
	}
	if err := findings.InspectFiles(ctx, pod.Checkpoint(), names); err != nil || !migration.Spec.DryRun && !migration.StandsBy() {
		return findings, err
	}
	least := source.LeastPause(migration, object, m.Prover.proven().Pause, pod.Checkpoint().Census())
	if engine == v1alpha1.EngineKubelet {
		least += time.Duration(float64(findings.MemoryBytes) / kubeletRate * float64(time.Second))
	}
	report.Pause.PredictedMilliseconds = least.Milliseconds()
	if budget := migration.Terms().MaxPause; budget != nil && migration.Spec.DryRun && least > budget.Duration {
		findings.Add(errclass.Class(v1alpha1.ReasonPauseTooLong), "the pause would last at least %d ms, and maxPause is %s", least.Milliseconds(), budget.Duration)
	}
	return findings, nil
}

// Find implements source.Machine.
func (m *Machine) Find(ctx context.Context, migration *v1alpha1.PodMigration) (*corev1.Pod, journal.Pod, v1alpha1.Engine, error) {
	object := &corev1.Pod{}
	err := m.API.Get(ctx, client.ObjectKey{Namespace: migration.Namespace, Name: migration.Spec.PodName}, object)
	if client.IgnoreNotFound(err) != nil {
		return nil, journal.Pod{}, "", err
	}
	if object.UID != migration.Status.SourcePodUID {
		return nil, journal.Pod{}, "", v1alpha1.Problemf(v1alpha1.ReasonPodStopped, "pod %s is gone", migration.Spec.PodName)
	}
	object = migration.Status.Policy.Govern(object)
	pod, err := m.Runtime.Find(ctx, object)
	if errors.Is(err, node.ErrNoSandbox) {
		return nil, pod, "", v1alpha1.Problemf(v1alpha1.ReasonPodNotRunning, "%v", err)
	} else if err != nil {
		return nil, pod, "", err
	}
	pod.Containers = slices.DeleteFunc(pod.Containers, func(c journal.Container) bool { return isEphemeral(object, c) })
	if missing := pod.FirstMissing(replacement.Running(object)...); missing != "" {
		return nil, pod, "", source.ContainerEnd(object, missing, pod, v1alpha1.Problemf(v1alpha1.ReasonPodNotRunning, "container %s is not running", missing))
	}
	if pod.NetNS == "" {
		return nil, pod, "", v1alpha1.Problemf(v1alpha1.ReasonHostNamespace, "the pod is on its node's network")
	}

	shim, err := pod.Sandbox.Shim()
	if err != nil {
		return nil, pod, "", err
	}
	engine, known := engineOfShim[shim]
	if !known {
		return nil, pod, "", v1alpha1.Problemf(v1alpha1.ReasonUnsupportedRuntime, "the pod runs on %s", shim)
	}
	if engine == v1alpha1.EngineCRIU {
		// Memory that is still arriving from the last move would look unused.
		_, err = awaitLoaded(ctx, pod)
	} else if object.Annotations[v1alpha1.AnnotationEngine] == string(v1alpha1.EngineKubelet) {
		engine = v1alpha1.EngineKubelet
	}
	return object, pod, engine, err
}

func hasSELinuxLabels(pod journal.Pod) (bool, error) {
	spec, err := pod.Containers[0].Bundle.Spec()
	return err == nil && spec.Process.SelinuxLabel != "", err
}

func sourcePod(object *corev1.Pod, pod journal.Pod) checkpoint.Pod {
	allowing := pod.Checkpoint()
	allowing.Allowed = allow.Of(object.Annotations)
	allowing.KeepLogs = v1alpha1.SwitchOr(object, v1alpha1.AnnotationKeepLogs, false)
	_, allowing.Moved = object.Annotations[v1alpha1.AnnotationOrigin]
	origin, _ := replacement.OriginOf(object, &v1alpha1.MigrationNode{}) // The controller has refused one that is malformed.
	allowing.KnownCPUs = int(origin.PossibleCPUs)
	return allowing
}

// inspectPatiently looks again while a problem may pass. On a busy node one look can take all the patience, so
// a problem stands only if several looks in a row have found it, or others have kept coming for much longer.
func inspectPatiently(ctx context.Context, pod checkpoint.Pod, patience time.Duration) (findings preflight.Findings, err error) {
	const leastLooks, longerBy = 3, 5
	began, streaks := time.Now(), map[errclass.Error]int{}
	_ = wait.PollUntilContextTimeout(ctx, execPollInterval, longerBy*patience, true, func(context.Context) (bool, error) {
		findings = preflight.Findings{}
		err = findings.InspectProcesses(pod)
		earlier, lasts := streaks, false
		streaks = map[errclass.Error]int{}
		for _, problem := range findings.Problems {
			streaks[problem] = earlier[problem] + 1
			lasts = lasts || streaks[problem] >= leastLooks
		}
		return !findings.MayPass || lasts && time.Since(began) >= patience, nil
	})
	return findings, err
}

// inspectRunning looks at what can change from one moment to the next.
func inspectRunning(ctx context.Context, object *corev1.Pod, pod journal.Pod) (findings preflight.Findings, err error) {
	findings, err = inspectPatiently(ctx, sourcePod(object, pod), passingTime(object))
	if err != nil || findings.Untouchable {
		return findings, err
	}
	if findings.FacadeReliance, err = sourcePod(object, pod).FacadeReliance(); err != nil {
		return findings, err
	}
	setup, err := unportableNetwork(object, pod)
	if len(setup) > 0 {
		findings.Add(errclass.Class(v1alpha1.ReasonOwnNetworkSetup), "the pod has %s", strings.Join(setup, "; "))
	}
	return findings, err
}
