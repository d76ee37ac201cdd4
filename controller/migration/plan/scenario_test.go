package plan

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/migration/plan/action"
	"drover.dev/drover/controller/migration/plan/observed"
	"drover.dev/drover/controller/preflight"
	"drover.dev/drover/controller/replacement"
)

// scenario plays the API server, the kubelets and the agents around Decide.
type scenario struct {
	*testing.T
	observed.World
	status  *v1alpha1.PodMigrationStatus
	actions []action.Action
	// rejection is admission's answer to a replacement.
	rejection *v1alpha1.Problem
	// storeFault is the store's answer to the controller.
	storeFault *v1alpha1.Problem
}

func newScenario(t *testing.T, strategy v1alpha1.Strategy) *scenario {
	s := &scenario{T: t, World: observed.World{
		Now: time.Unix(1e9, 0),
		Migration: &v1alpha1.PodMigration{
			ObjectMeta: metav1.ObjectMeta{Name: "move", UID: "migration"},
			Spec:       v1alpha1.PodMigrationSpec{PodName: "app", TimeoutSeconds: 600, AllowRestart: true, KeepName: new(false), Terms: v1alpha1.Terms{Strategy: strategy}},
		},
		Source: &corev1.Pod{
			ObjectMeta: metav1.ObjectMeta{Name: "app", UID: "source", Labels: map[string]string{"app": "app"}, Annotations: map[string]string{}},
			Spec:       corev1.PodSpec{NodeName: "node1", Containers: []corev1.Container{{Name: "main"}}},
		},
		Cluster: preflight.Cluster{Nodes: map[string]*corev1.Node{}, Agents: map[string]*v1alpha1.MigrationNode{}},
	}}
	s.status = &s.Migration.Status
	s.run(s.Source)
	s.join("node1")
	s.join("node2")
	return s
}

func (s *scenario) join(name string) {
	s.Cluster.Nodes[name] = &corev1.Node{Status: corev1.NodeStatus{Conditions: []corev1.NodeCondition{{Type: corev1.NodeReady, Status: corev1.ConditionTrue}}}}
	s.Cluster.Agents[name] = &v1alpha1.MigrationNode{ObjectMeta: metav1.ObjectMeta{Name: name}, Status: v1alpha1.MigrationNodeStatus{
		Protocol: v1alpha1.OwnProtocol(), CPUFeatures: []string{"avx"}, FreeDiskBytes: 1 << 30, FreeMemoryBytes: 1 << 30,
		Conditions: []metav1.Condition{{Type: v1alpha1.ConditionReady, Status: metav1.ConditionTrue}},
	}}
}

func (s *scenario) run(pod *corev1.Pod) {
	pod.Status.Phase, pod.Status.PodIP = corev1.PodRunning, "10.0.0."+pod.Spec.NodeName[4:]
	pod.Status.ContainerStatuses = []corev1.ContainerStatus{{Name: "main", State: corev1.ContainerState{Running: &corev1.ContainerStateRunning{}}}}
	s.set(pod, corev1.ContainersReady, corev1.ConditionTrue, "")
	if len(pod.Spec.ReadinessGates) == 0 {
		s.set(pod, corev1.PodReady, corev1.ConditionTrue, "")
	}
}

func (s *scenario) set(pod *corev1.Pod, kind corev1.PodConditionType, status corev1.ConditionStatus, reason string) {
	if v1alpha1.PodCondition(pod, kind) == nil {
		pod.Status.Conditions = append(pod.Status.Conditions, corev1.PodCondition{Type: kind})
	}
	*v1alpha1.PodCondition(pod, kind) = corev1.PodCondition{Type: kind, Status: status, Reason: reason, LastTransitionTime: metav1.NewTime(s.Now)}
}

func (s *scenario) bind(node string) {
	s.Replacement.Spec.NodeName = node
	s.set(s.Replacement, corev1.PodScheduled, corev1.ConditionTrue, "")
}

func (s *scenario) noRoom() {
	s.set(s.Replacement, corev1.PodScheduled, corev1.ConditionFalse, corev1.PodReasonUnschedulable)
}

func (s *scenario) own(apiVersion, kind string) {
	s.Source.OwnerReferences = []metav1.OwnerReference{{APIVersion: apiVersion, Kind: kind, Name: "owner", Controller: new(true)}}
}

func (s *scenario) pass(duration time.Duration) { s.Now = s.Now.Add(duration) }

func (s *scenario) cancel() { s.Migration.DeletionTimestamp = new(metav1.NewTime(s.Now)) }

func (s *scenario) source(state v1alpha1.SourceState, reasons ...v1alpha1.Reason) {
	s.status.Source = &v1alpha1.SourceReport{Attempt: s.status.Attempt, State: state, Engine: v1alpha1.EngineCRIU, CleanedUp: true}
	for _, reason := range reasons {
		s.status.Source.Problems = append(s.status.Source.Problems, v1alpha1.Problem{Reason: reason, Message: "Said the source"})
	}
}

func (s *scenario) target(state v1alpha1.TargetState, reasons ...v1alpha1.Reason) {
	s.status.Target = &v1alpha1.TargetReport{Attempt: s.status.Attempt, State: state, CleanedUp: true}
	for _, reason := range reasons {
		s.status.Target.Problem = &v1alpha1.Problem{Reason: reason, Message: "Said the target"}
	}
}

// expect decides until nothing changes, and checks the phase and the actions on the way.
func (s *scenario) expect(phase v1alpha1.Phase, actions ...action.Action) {
	s.Helper()
	s.comeToRest()
	require.Equal(s, phase, s.status.Phase, s.status.Message)
	require.Equal(s, actions, s.actions)
}

func (s *scenario) comeToRest() {
	s.Helper()
	s.actions = nil
	for range 50 {
		before := s.Migration.DeepCopy()
		decision := Decide(s.World)
		require.Equal(s, before, s.Migration, "Decide changed its input")
		s.apply(decision)
		if decision.Action == action.None && before.Status.Phase == s.status.Phase && before.Status.Ledger.Step == s.status.Ledger.Step &&
			before.Status.Strategy == s.status.Strategy {
			require.NotEmpty(s, s.status.Message)
			return
		}
	}
	s.Fatalf("no rest after %v", s.actions)
}

func (s *scenario) expectFailure(reason v1alpha1.Reason, actions ...action.Action) {
	s.Helper()
	s.expect(v1alpha1.PhaseFailed, actions...)
	require.Equal(s, reason, s.status.Reason, s.status.Message)
	require.Contains(s, s.status.Message, reason.Info().Advice)
}

func (s *scenario) apply(decision Decision) {
	require.Equal(s, s.status.Source, decision.Status.Source)
	require.Equal(s, s.status.Target, decision.Status.Target)
	*s.status = decision.Status
	if decision.Action != action.None {
		s.actions = append(s.actions, decision.Action)
	}
	switch decision.Action {
	case action.Propose, action.CreateReplacement:
		if s.rejection != nil {
			s.apply(Rejected(s.World, s.rejection))
			return
		}
		pod := decision.Pod.DeepCopy()
		if decision.Action == action.CreateReplacement {
			require.Equal(s, s.status.TargetPod, pod.Name)
			pod.UID, s.Replacement = types.UID(pod.Name), pod
		}
		s.apply(Admitted(s.World, decision.Pod, pod))
	case action.DeleteReplacement:
		s.Replacement = nil
	case action.WithholdLabels:
		s.apply(Withheld(s.World))
	case action.OpenGate:
		s.set(s.Replacement, v1alpha1.ReadinessGate, corev1.ConditionTrue, "")
		s.set(s.Replacement, corev1.PodReady, v1alpha1.PodCondition(s.Replacement, corev1.ContainersReady).Status, "")
	case action.SwapOwners:
		if s.Source != nil {
			s.Source.OwnerReferences = s.Replacement.OwnerReferences
		}
		s.Replacement.OwnerReferences = s.status.Ledger.Owners
	case action.FindServices:
		s.apply(Leave(s.World, s.Source.Labels))
	case action.LeaveServices:
		s.Source.Labels = nil
		s.apply(Left(s.World))
	case action.ReturnSource:
		s.Source.Labels, s.Source.OwnerReferences = s.status.Ledger.Labels, s.status.Ledger.Owners
	case action.DeleteSource:
		s.Source.DeletionTimestamp = new(metav1.NewTime(s.Now.Add(30 * time.Second)))
	case action.StartReplacement:
		s.Replacement.Annotations[v1alpha1.AnnotationStart] = replacement.Started
	case action.RecordTemplate:
		s.Template = decision.Pod
		s.apply(Recorded(s.World, "template"))
	case action.Vacate:
		s.Previous, s.Replacement = s.Replacement, nil
		for _, pod := range []*corev1.Pod{s.Source, s.Previous} {
			if pod != nil {
				pod.DeletionTimestamp = new(metav1.NewTime(s.Now))
			}
		}
	case action.ForceVacate:
		s.Source, s.Previous = nil, nil
	case action.SendHerald:
		s.apply(Heralded(s.World, s.rejection == nil))
	case action.DismissHerald:
		s.apply(Dismissed(s.World))
	case action.Lodge:
		s.apply(Lodged(s.World))
	case action.CreateRename:
		s.Renaming.Migration = Rename(s.Migration)
	case action.DeleteRename:
		s.Renaming.Migration = nil
	case action.TidyReplacement:
		delete(s.Replacement.Annotations, v1alpha1.AnnotationAwaitRestore)
	default:
		s.applyToStore(decision)
	}
}

// toScheduling and toCopying go on from Preflight.
func (s *scenario) toScheduling() {
	s.Helper()
	s.source(v1alpha1.SourceChecked)
	s.expect(v1alpha1.PhaseScheduling, action.CreateReplacement)
}

func (s *scenario) toCopying() {
	s.Helper()
	s.toScheduling()
	s.bind("node2")
	s.expect(v1alpha1.PhaseParking, action.WithholdLabels)
	s.run(s.Replacement)
	s.target(v1alpha1.TargetParked)
	if s.status.Sequential || s.status.Engine.OnStockRuntime() {
		s.expect(v1alpha1.PhaseCopying, action.RecordTemplate)
	} else {
		s.expect(v1alpha1.PhaseCopying)
	}
}

func inPreflight(t *testing.T, strategy v1alpha1.Strategy) *scenario {
	s := newScenario(t, strategy)
	s.expect(v1alpha1.PhasePreflight, action.Propose)
	return s
}

func inCopying(t *testing.T, strategy v1alpha1.Strategy) *scenario {
	s := inPreflight(t, strategy)
	s.toCopying()
	return s
}
