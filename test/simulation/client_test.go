package simulation

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"strings"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/strategicpatch"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"drover.dev/drover/api/v1alpha1"
)

var (
	errUnreachable = errors.New("the API server does not answer")
	errNotFound    = apierrors.NewNotFound(schema.GroupResource{}, "")
	errConflict    = apierrors.NewConflict(schema.GroupResource{}, "", errors.New("it has changed"))
)

// cache reads the API server's objects at once.
type cache struct{ *world }

func (c cache) Get(_ context.Context, key client.ObjectKey, into client.Object, _ ...client.GetOption) error {
	switch into := into.(type) {
	case *v1alpha1.PodMigration:
		if key.Name == callerName {
			return copyInto(into, c.api.caller)
		}
		return copyInto(into, c.api.migration)
	case *appsv1.ControllerRevision:
		return copyInto(into, c.api.template)
	case *v1alpha1.PodSnapshot:
		if s := c.api.snapshot; s != nil && s.Name == key.Name {
			return copyInto(into, s)
		}
	case *corev1.Node:
		return copyInto(into, c.nodeNamed(key.Name).object())
	case *v1alpha1.MigrationNode:
		return copyInto(into, c.nodeNamed(key.Name).published())
	case *corev1.Pod:
		if p := c.podNamed(key.Name); p != nil {
			return copyInto(into, p.object)
		}
	}
	return errNotFound
}

func copyInto[T any, P interface {
	*T
	DeepCopyInto(*T)
}](into *T, stored P) error {
	if stored == nil {
		return errNotFound
	}
	stored.DeepCopyInto(into)
	return nil
}

// List ignores selectors, since there is one of most things.
func (c cache) List(_ context.Context, into client.ObjectList, _ ...client.ListOption) error {
	switch into := into.(type) {
	case *v1alpha1.PodMigrationList:
		if m := c.api.migration; m != nil {
			into.Items = []v1alpha1.PodMigration{*m}
		}
		if m := c.api.caller; m != nil {
			into.Items = append(into.Items, *m)
		}
	case *corev1.ServiceList:
		into.Items = []corev1.Service{{Spec: corev1.ServiceSpec{Selector: appLabels()}}}
	case *corev1.PodList:
		for _, p := range c.pods {
			if p.object != nil {
				into.Items = append(into.Items, *p.object.DeepCopy())
			}
		}
	case *corev1.NodeList:
		for _, n := range c.nodes {
			into.Items = append(into.Items, *n.object())
		}
	case *v1alpha1.MigrationNodeList:
		for _, n := range c.nodes {
			into.Items = append(into.Items, *n.published())
		}
	}
	return nil
}

// apiClient makes a program's requests. A method that the product does not use panics.
type apiClient struct {
	client.Client
	program *program
}

// request is late only if it is a report: an agent cancels those in flight. Any
// other takes effect before it fails, or not at all.
func (c apiClient) request(ctx context.Context, action string, risks mishap, do func() error) error {
	p := c.program
	err := p.try(ctx, action, risks, func(fate mishap) error {
		switch {
		case p.api.outages > 0 || p.node != nil && p.node.apiCuts > 0:
			return errUnreachable
		case fate == late:
			p.after(p.delay, "a late request arrives: "+action, func() { _ = p.api.outages == 0 && do() == nil })
		case fate == unanswered:
			_ = do()
		case fate != fails:
			return do()
		}
		return errMishap
	})
	if errors.Is(err, errUnreachable) {
		sleep(ctx, outageDelay)
	}
	return err
}

func kindOf(object runtime.Object) string { return reflect.TypeOf(object).Elem().Name() }

func (c apiClient) Get(ctx context.Context, key client.ObjectKey, into client.Object, _ ...client.GetOption) error {
	return c.request(ctx, "read a "+kindOf(into), fails, func() error {
		w := c.program.world
		if _, isPod := into.(*corev1.Pod); isPod && key.Name == w.old().name && w.status.Checkpoint == nil {
			w.old().unwantedInTime = w.old().unwanted
		}
		return cache{w}.Get(ctx, key, into)
	})
}

func (c apiClient) List(ctx context.Context, into client.ObjectList, _ ...client.ListOption) error {
	return c.request(ctx, "read a "+kindOf(into), fails, func() error { return cache{c.program.world}.List(ctx, into) })
}

func (c apiClient) Create(ctx context.Context, object client.Object, options ...client.CreateOption) error {
	w, dryRun := c.program.world, len(new(client.CreateOptions).ApplyOptions(options).DryRun) > 0
	return c.request(ctx, map[bool]string{false: "create a ", true: "propose a "}[dryRun]+kindOf(object), fails|unanswered, func() error {
		switch object := object.(type) {
		case *appsv1.ControllerRevision:
			object.UID = types.UID(w.noteChange())
			w.api.template = object.DeepCopy()
		case *v1alpha1.PodSnapshot:
			if w.api.snapshot == nil || w.api.snapshot.Name != object.Name {
				object.UID = types.UID(w.noteChange())
				w.api.snapshot = object.DeepCopy()
			}
		case *corev1.Pod:
			if w.status.Reservation != nil && !metav1.IsControlledBy(object, &metav1.ObjectMeta{UID: migrationUID}) {
				return apierrors.NewForbidden(schema.GroupResource{}, object.Name, errors.New("the policy 'drover-reservation' denies it"))
			} else if w.podNamed(object.Name) != nil {
				return apierrors.NewAlreadyExists(schema.GroupResource{}, object.Name)
			} else if !dryRun {
				w.createPod(object.DeepCopy()).object.DeepCopyInto(object)
			}
		}
		return nil
	})
}

func (c apiClient) Delete(ctx context.Context, object client.Object, options ...client.DeleteOption) error {
	w, how := c.program.world, new(client.DeleteOptions).ApplyOptions(options)
	return c.request(ctx, "delete a "+kindOf(object), fails|unanswered, func() error {
		switch object.(type) {
		case *v1alpha1.PodSnapshot:
			w.api.snapshot = nil
			return nil
		case *appsv1.ControllerRevision:
			if w.api.template != nil && w.api.template.Name == object.GetName() {
				w.api.template = nil
			}
			return nil
		}
		p := w.podNamed(object.GetName())
		if p == nil {
			return errNotFound
		} else if p.uid != *how.Preconditions.UID {
			return errConflict
		}
		if p == w.old() && c.program.node == nil {
			w.retired = true
		} else if p == w.old() && !p.deleted() {
			w.deletedForCommit = true
		}
		p.delete(time.Duration(ptr.Deref(how.GracePeriodSeconds, int64(defaultGrace.Seconds()))) * time.Second)
		return nil
	})
}

func (c apiClient) Patch(ctx context.Context, object client.Object, patch client.Patch, _ ...client.PatchOption) error {
	return c.patch(ctx, "change a "+kindOf(object), object, patch)
}

func (c apiClient) Status() client.SubResourceWriter { return statusWriter{apiClient: c} }

type statusWriter struct {
	client.SubResourceWriter
	apiClient apiClient
}

func (s statusWriter) Patch(ctx context.Context, object client.Object, patch client.Patch, _ ...client.SubResourcePatchOption) error {
	if m, ok := object.(*v1alpha1.PodMigration); !ok {
		return s.apiClient.patch(ctx, "open the gate", object, patch)
	} else if patch.Type() != types.JSONPatchType {
		return s.apiClient.patch(ctx, "store the phase "+string(m.Status.Phase), object, patch)
	}
	return s.apiClient.report(ctx, patch)
}

// patch takes a PodMigration whole, since the controller always names the version that it has read.
func (c apiClient) patch(ctx context.Context, action string, object client.Object, patch client.Patch) error {
	w := c.program.world
	return c.request(ctx, action, fails|unanswered, func() error {
		if s, isSnapshot := object.(*v1alpha1.PodSnapshot); isSnapshot {
			w.noteChange()
			w.api.snapshot = s.DeepCopy()
			return nil
		}
		m, isMigration := object.(*v1alpha1.PodMigration)
		switch {
		case !isMigration:
			return w.patchPod(object.(*corev1.Pod), patch)
		case w.api.migration == nil:
			return errNotFound
		case w.api.migration.ResourceVersion != m.ResourceVersion:
			return errConflict
		}
		stored := m.DeepCopy()
		w.storeMigration(stored)
		m.ResourceVersion = stored.ResourceVersion
		return nil
	})
}

func (w *world) patchPod(object *corev1.Pod, patch client.Patch) error {
	p := w.podNamed(object.Name)
	if p == nil {
		return errNotFound
	}
	var patched corev1.Pod
	if err := json.Unmarshal(must(strategicpatch.StrategicMergePatch(must(json.Marshal(p.object)), must(patch.Data(object)), corev1.Pod{})), &patched); err != nil {
		return err
	}
	if patched.UID != p.uid || patched.ResourceVersion != p.object.ResourceVersion {
		return errConflict
	}
	p.store(&patched)
	return nil
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// report applies an agent's patch, under the rules of the CRD.
func (c apiClient) report(ctx context.Context, patch client.Patch) error {
	var operations [3]struct {
		Path  string
		Value json.RawMessage
	}
	var said v1alpha1.PodMigrationStatus
	err := json.Unmarshal(must(patch.Data(nil)), &operations)
	role := strings.TrimPrefix(operations[2].Path, "/status/")
	if err := errors.Join(err, json.Unmarshal(fmt.Appendf(nil, `{"attempt":%s,%q:%s}`, operations[1].Value, role, operations[2].Value), &said)); err != nil {
		panic(err)
	}
	source, target := said.CurrentSource(), said.CurrentTarget()
	action := fmt.Sprint("report ", source.State, target.State)
	if source.CleanedUp || target.CleanedUp {
		action += " and cleaned up"
	}
	w := c.program.world
	return c.request(ctx, action, fails|unanswered|late, func() error {
		m := w.api.migration
		if m == nil || m.Status.Attempt != said.Attempt || takesBack(&m.Status, &said) {
			return errors.New("the report is refused")
		}
		if !reflect.DeepEqual(said.Source, cmp.Or(m.Status.Source, &v1alpha1.SourceReport{})) {
			w.changeMigration(func(m *v1alpha1.PodMigration) {
				m.Status.Source, m.Status.Target = cmp.Or(said.Source, m.Status.Source), cmp.Or(said.Target, m.Status.Target)
			})
		}
		return nil
	})
}

func takesBack(status, said *v1alpha1.PodMigrationStatus) bool {
	if before, after := status.CurrentSource(), said.Source; after != nil {
		final := slices.Contains([]v1alpha1.SourceState{v1alpha1.SourceRefused, v1alpha1.SourceMoved, v1alpha1.SourceUndone}, before.State)
		return final && (after.State != before.State || before.CleanedUp && !after.CleanedUp)
	}
	switch before, after := status.CurrentTarget(), said.Target; before.State {
	case v1alpha1.TargetResumed, v1alpha1.TargetAborted:
		return after.State != before.State || before.CleanedUp && !after.CleanedUp
	case v1alpha1.TargetHeld:
		return after.State == v1alpha1.TargetParked || after.State == v1alpha1.TargetAwaitingSpace
	default:
		return before.State == v1alpha1.TargetParked && after.State == v1alpha1.TargetAwaitingSpace
	}
}
