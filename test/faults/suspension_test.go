package faults

import (
	"testing"

	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/hack/lab/cluster"
	. "drover.dev/drover/test/harness"
)

// suspension is a pod that is being suspended or resumed when a fault strikes.
type suspension struct {
	*Witness
	pod     *corev1.Pod
	m       *Migration
	release func()
}

func beginSuspension(t *testing.T) *suspension {
	pod := SubjectPod("app", "--memory=1")
	metav1.SetMetaDataAnnotation(&pod.ObjectMeta, v1alpha1.AnnotationKeepAddress, "true")
	c := &suspension{Witness: NewSpace(t).Witness(pod), release: func() {}}
	c.pod = c.Start(pod)
	c.AwaitBeat()
	c.m = c.BeginHeld(Spec{PodName: pod.Name, Store: v1alpha1.StoreSuspend, KeepName: new(true)}, v1alpha1.PhasePending)
	return c
}

func (c *suspension) holdIn(phase v1alpha1.Phase) {
	c.HoldIn(c.m, phase)
	c.m = Await(c.Space, c.m, "held in "+string(phase), IsHeld)
}

func (c *suspension) suspend() {
	c.HoldIn(c.m, "")
	c.m = c.AwaitPhase(c.m, v1alpha1.PhaseSuspended)
}

// askToResume does nothing unless the pod waits for that.
func (c *suspension) askToResume() {
	_, _ = c.Try("patch", "pod", c.pod.Name, "-p", `{"spec":{"schedulingGates":null}}`)
}

// suspensionPoints each take a suspension to where the fault is to strike.
var suspensionPoints = map[string]func(*suspension){
	"Dump": func(c *suspension) {
		hold := c.HoldCRIU(c.m, Node1, "pre-dump")
		c.HoldIn(c.m, "")
		hold.AwaitPID()
		c.release = hold.Release
	},
	"Stored":    func(c *suspension) { c.holdIn(v1alpha1.PhaseCopying) },
	"Replacing": func(c *suspension) { c.holdIn(v1alpha1.PhaseReplacing) },
	"Suspended": (*suspension).suspend,
	"Placed": func(c *suspension) {
		c.suspend()
		c.HoldIn(c.m, v1alpha1.PhaseReplacing)
		c.askToResume()
		c.holdIn(v1alpha1.PhaseReplacing)
	},
	"Restore": func(c *suspension) {
		c.suspend()
		for _, node := range Lab.Nodes {
			c.HoldCRIU(c.m, node, AfterRestore)
		}
		c.askToResume()
		c.m = c.AwaitPhase(c.m, v1alpha1.PhaseRestoring)
		target, err := Lab.Node(c.m.Status.TargetNode)
		require.NoError(c, err)
		c.HoldCRIU(c.m, target, AfterRestore).AwaitPID()
		c.release = func() {
			for _, node := range Lab.Nodes {
				c.HoldCRIU(c.m, node, AfterRestore).Release()
			}
		}
	},
}

func TestTheFaultMatrixOfSuspensions(t *testing.T) {
	WithPlacesForAll(t)
	AllowHolds(t)
	for name, f := range map[string]Fault{
		"agents":     AgentDies(Lab.Nodes...),
		"controller": {OfDrover: true, Outage: ControllerDies},
		"containerd": {Outage: CrashOn(cluster.Containerd, Lab.Nodes...)},
		"kubelet":    {Outage: CrashOn(cluster.Kubelet, Lab.Nodes...)},
		"api-server": {WithoutAPI: true, Outage: apiServerDies},
	} {
		t.Run(name, func(t *testing.T) {
			// Those that have a deadline are reached last.
			points := []string{"Suspended", "Replacing", "Placed", "Restore", "Dump", "Stored"}
			var cells []*suspension
			for _, at := range points {
				cells = append(cells, beginSuspension(t))
				suspensionPoints[at](cells[len(cells)-1])
			}

			lift := f.Outage(t)
			for _, c := range cells {
				if c.release(); !f.WithoutAPI {
					c.HoldIn(c.m, "")
					c.askToResume()
				}
			}
			if f.OfDrover {
				CheckOutOfTheWay(t, Node1, Node2)
			}
			lift()

			for _, c := range cells {
				c.HoldIn(c.m, "")
			}
			for i, c := range cells {
				t.Run(points[i], func(t *testing.T) { c.T = t; c.judge() })
			}
			CheckOutOfTheWay(t, Lab.Nodes...)
		})
	}
}

func (c *suspension) judge() {
	Await(c.Space, c.m, "over", func(m *Migration) bool {
		if m.Status.Phase == v1alpha1.PhaseSuspended {
			c.askToResume()
		}
		return m.Status.Over()
	})
	m := c.CheckOwnGuarantees(c.m)
	c.Logf("%s in attempt %d: %s", m.Status.Phase, m.Status.Attempt, m.Status.Message)
	require.True(c, MovedLive(m), m.Status.Message)
	Eventually(c.T, func() error {
		left := c.Kubectl("get", "podsnapshots", "-o", "name")
		return Expect(left == "", "NothingLeftBehind: %s", left)
	})
}
