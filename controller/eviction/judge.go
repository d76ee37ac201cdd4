package eviction

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/preflight"
	"drover.dev/drover/controller/replica"
)

// What a PodMigration keeps of the eviction that waits for it.
const (
	// annotationDue is when that eviction stops waiting.
	annotationDue = "drover.dev/eviction-due"
	annotationUID = "drover.dev/evicted-uid"
	// annotationAnswered means that an evicter has been told that the pod is gone.
	annotationAnswered = "drover.dev/eviction-answered"
)

const (
	// settleTime is how long past its deadline a move is given to end.
	settleTime = 15 * time.Second
	// retryWindow is how long after a move an eviction by name can be a retry of the one that caused it.
	retryWindow = 2 * time.Minute
	// failureMemory is how long evictions go ahead after a failed move, and blockedRetry
	// how long a pod that blocks waits to be tried again.
	failureMemory, blockedRetry = 5 * time.Minute, 30 * time.Second
)

// Settings are the controller's.
type Settings struct {
	// Timeout is how long an eviction waits for a move, unless the pod says.
	Timeout  time.Duration
	CoolDown time.Duration
}

// Case is an eviction that is no dry run.
type Case struct {
	Settings
	Now             time.Time
	Namespace, Name string
	// Pod is nil if none has the name.
	Pod *corev1.Pod
	// Migrations holds the namespace's unfinished ones, and all that name the pod.
	Migrations []v1alpha1.PodMigration
	Cluster    preflight.Cluster
	// NodeEnd is as the function of that name returns it.
	NodeEnd time.Time
}

// Answer is what the evicter is told.
type Answer int

const (
	// Proceed leaves the eviction to the API server and the pod's budget.
	Proceed Answer = iota
	// Retry is 429.
	Retry
	// Gone is 404: the pod that was meant has left, and the one with its name is to stay.
	Gone
)

// Verdict is an Answer, and what must be written before it is given.
type Verdict struct {
	Answer  Answer
	Message string
	// Create is a migration to create. Annotate is one to give the annotations.
	Create, Annotate *v1alpha1.PodMigration
	Annotations      map[string]string
}

// Judge answers an eviction.
func Judge(c Case) Verdict {
	if i := slices.IndexFunc(c.Migrations, c.moves); i >= 0 {
		return c.awaitMove(&c.Migrations[i])
	}
	pod := c.Pod
	if pod == nil || pod.DeletionTimestamp != nil {
		return Verdict{}
	}
	policy, last := v1alpha1.EvictionPolicyOf(pod), c.lastMove()
	if last != nil {
		if verdict, settled := c.afterMove(last); settled {
			return verdict
		}
	}
	if policy == "" || policy == v1alpha1.OnEvictionEvict || pod.Status.Phase != corev1.PodRunning || preflight.OfItsNode(pod) {
		return Verdict{}
	}
	return c.beginMove(last)
}

func (c Case) moves(m v1alpha1.PodMigration) bool {
	switch pod := c.Pod; {
	case !m.Moving() || m.Spec.AfterDeletion:
		return false
	case pod == nil:
		return m.Spec.PodName == c.Name && m.Status.Sequential
	default:
		return m.Spec.PodName == pod.Name && cmp.Or(m.Status.SourcePodUID, pod.UID) == pod.UID || m.Status.TargetPodUID == pod.UID || replica.MadeFor(pod, &m)
	}
}

func (c Case) blocks() bool {
	return c.Pod != nil && v1alpha1.EvictionPolicyOf(c.Pod) == v1alpha1.OnEvictionBlock
}

// deadline returns when a move must have committed, and a warning if the pod's own setting is malformed.
func (c Case) deadline() (deadline time.Time, warning string) {
	timeout := c.Timeout
	if c.Pod == nil {
		return c.Now.Add(timeout), ""
	}
	if text, set := c.Pod.Annotations[v1alpha1.AnnotationEvictionTimeout]; set {
		if own, err := v1alpha1.ParseDuration(text, time.Second, maxTimeout); err == nil {
			timeout = own
		} else {
			warning = fmt.Sprintf(" The annotation %s is ignored: %v.", v1alpha1.AnnotationEvictionTimeout, err)
		}
	}
	if deadline = c.Now.Add(timeout); !c.NodeEnd.IsZero() && Cutoff(c.Pod, c.Now, c.NodeEnd).Before(deadline) {
		deadline = Cutoff(c.Pod, c.Now, c.NodeEnd)
	}
	return deadline, warning
}

func (c Case) annotations() map[string]string {
	deadline, _ := c.deadline()
	annotations := map[string]string{annotationDue: deadline.Add(settleTime).UTC().Format(time.RFC3339)}
	if c.Pod != nil {
		annotations[annotationUID] = string(c.Pod.UID)
	}
	return annotations
}

func (c Case) awaitMove(m *v1alpha1.PodMigration) Verdict {
	verdict := Verdict{Answer: Retry, Message: fmt.Sprintf("Drover is moving the pod (PodMigration %s is %s)", m.Name, cmp.Or(m.Status.Phase, v1alpha1.PhasePending))}
	switch due, err := time.Parse(time.RFC3339, m.Annotations[annotationDue]); {
	case err != nil:
		verdict.Annotate, verdict.Annotations = m, c.annotations()
	case c.Now.Before(due):
	case c.arrived(m):
		return gone(m)
	case !c.blocks():
		return Verdict{}
	}
	return verdict
}

// arrived reports whether the pod is the one that m made elsewhere under the evicted one's name.
func (c Case) arrived(m *v1alpha1.PodMigration) bool {
	pod := c.Pod
	return pod != nil && m.Spec.PodName == pod.Name && pod.UID != m.Status.SourcePodUID && pod.Spec.NodeName != m.Status.SourceNode &&
		(m.Status.TargetPodUID == pod.UID || replica.MadeFor(pod, m))
}

func gone(m *v1alpha1.PodMigration) Verdict {
	return Verdict{
		Answer: Gone, Message: fmt.Sprintf("the pod has left node %s (PodMigration %s)", m.Status.SourceNode, m.Name),
		Annotate: m, Annotations: map[string]string{annotationAnswered: "true"},
	}
}

// lastMove returns the latest ended migration of this pod that an eviction waited for.
func (c Case) lastMove() (last *v1alpha1.PodMigration) {
	for i := range c.Migrations {
		m := &c.Migrations[i]
		ofPod := m.Annotations[annotationUID] == string(c.Pod.UID) || m.Status.TargetPodUID == c.Pod.UID
		if ofPod && m.Spec.PodName == c.Name && m.Status.CompletionTime != nil && metav1.HasAnnotation(m.ObjectMeta, annotationDue) &&
			(last == nil || !m.Status.CompletionTime.Before(last.Status.CompletionTime) && !m.CreationTimestamp.Before(&last.CreationTimestamp)) {
			last = m
		}
	}
	return last
}

func (c Case) afterMove(m *v1alpha1.PodMigration) (verdict Verdict, settled bool) {
	age := c.Now.Sub(m.Status.CompletionTime.Time)
	switch {
	case c.arrived(m):
		// kubectl drain retries by name. Several may drain one node, and all mean the pod that has left it.
		retry := !metav1.HasAnnotation(m.ObjectMeta, annotationAnswered) || c.Cluster.Leaving(m.Status.SourceNode) != ""
		return gone(m), retry && age < retryWindow && c.Cluster.Leaving(c.Pod.Spec.NodeName) == ""
	case m.Status.Reason == v1alpha1.ReasonDisruptionBudget:
		// The budget refuses an eviction too. When it allows one, the pod is to move rather than die.
		return Verdict{}, false
	case c.blocks():
		return Verdict{Answer: Retry, Message: fmt.Sprintf("the pod asks to block its eviction, and PodMigration %s failed: %s", m.Name, m.Status.Message)}, age < blockedRetry
	}
	return Verdict{}, age < failureMemory
}

func (c Case) beginMove(last *v1alpha1.PodMigration) Verdict {
	identity := string(c.Pod.UID)
	if last != nil {
		identity += string(last.UID)
	}
	m := &v1alpha1.PodMigration{
		ObjectMeta: metav1.ObjectMeta{Namespace: c.Namespace, Name: v1alpha1.MigrationName("evict", c.Name, identity), Annotations: c.annotations()},
		Spec:       Spec(c.Pod),
	}
	deadline, warning := c.deadline()
	Allow(&m.Spec, c.Now, deadline)
	m.Spec.CoolDownSeconds = int32(c.CoolDown.Seconds())
	return Verdict{Answer: Retry, Message: fmt.Sprintf("Drover is moving the pod (PodMigration %s).%s", m.Name, warning), Create: m}
}
