package cli

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/apimachinery/pkg/util/validation"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/preflight"
)

// Selection is some pods: those that are named, or else all of the namespace that match.
type Selection struct {
	Namespace string
	// Names are each POD, or TYPE/NAME for a pod or any workload.
	Names []string
	// Mapper knows the short names of types.
	Mapper   meta.RESTMapper
	Selector string
	// Node and All look into every namespace.
	Node string
	All  bool
}

// podArgument returns the name if the argument is that of a pod.
func podArgument(argument string) (name string, isPod bool) {
	kind, name, typed := strings.Cut(argument, "/")
	if !typed {
		return argument, true
	}
	return name, slices.Contains([]string{"pod", "pods", "po"}, strings.ToLower(kind))
}

func (s Selection) onePod() bool {
	if len(s.Names) != 1 {
		return false
	}
	_, isPod := podArgument(s.Names[0])
	return isPod
}

// pods leaves out, unless they are named, those that have ended or are ending, and those that a migration has in hand.
func (s Selection) pods(ctx context.Context, api client.Client) (pods []corev1.Pod, err error) {
	if len(s.Names) > 0 && (s.Selector != "" || s.Node != "" || s.All) {
		return nil, BadInputf("%s cannot be given with --selector, --node or --all-namespaces", s.Names[0])
	} else if len(s.Names) == 0 {
		return s.list(ctx, api)
	}
	seen, all := sets.New[string](), sync.OnceValues(func() (map[types.UID][]corev1.Pod, error) { return s.byWorkload(ctx, api) })
	for _, argument := range s.Names {
		found, err := s.named(ctx, api, argument, all)
		if err != nil {
			return nil, err
		}
		for _, pod := range found {
			if !seen.Has(pod.Name) {
				pods = append(pods, pod)
				seen.Insert(pod.Name)
			}
		}
	}
	return pods, nil
}

func (s Selection) list(ctx context.Context, api client.Client) ([]corev1.Pod, error) {
	selector, err := labels.Parse(s.Selector)
	if err != nil {
		return nil, BadInputf("--selector %q is malformed: %v", s.Selector, err)
	}
	options := []client.ListOption{client.MatchingLabelsSelector{Selector: selector}}
	if s.Node != "" {
		if err := api.Get(ctx, client.ObjectKey{Name: s.Node}, &corev1.Node{}); err != nil {
			return nil, orBadInput(err)
		}
		options = append(options, client.MatchingFields{"spec.nodeName": s.Node})
	} else if !s.All {
		options = append(options, client.InNamespace(s.Namespace))
	}
	var list corev1.PodList
	if err := api.List(ctx, &list, options...); err != nil {
		return nil, fmt.Errorf("list pods: %w", err)
	}
	return slices.DeleteFunc(list.Items, func(pod corev1.Pod) bool {
		// A pod that is on its way out may be in a namespace that takes no more PodMigrations.
		return pod.DeletionTimestamp != nil || preflight.Finished(&pod) || metav1.HasAnnotation(pod.ObjectMeta, v1alpha1.AnnotationAwaitRestore)
	}), nil
}

func (s Selection) named(ctx context.Context, api client.Client, argument string, byWorkload func() (map[types.UID][]corev1.Pod, error)) ([]corev1.Pod, error) {
	if _, isPod := podArgument(argument); isPod {
		pod, err := findPod(ctx, api, s.Namespace, argument)
		return []corev1.Pod{pod}, err
	}
	resource, name, _ := strings.Cut(argument, "/")
	kind, err := s.Mapper.KindFor(schema.ParseGroupResource(strings.ToLower(resource)).WithVersion(""))
	if meta.IsNoMatchError(err) || resource == "" || validation.IsDNS1123Subdomain(name) != nil {
		return nil, BadInputf("%q is neither a pod nor TYPE/NAME of a workload", argument)
	} else if err != nil {
		return nil, err
	}
	workload, err := metadataOf(ctx, api, kind, s.Namespace, name)
	if err != nil {
		return nil, orBadInput(err)
	}
	pods, err := byWorkload()
	if err == nil && len(pods[workload.UID]) == 0 {
		err = BadInputf("%s has no running pod", argument)
	}
	return pods[workload.UID], err
}

// byWorkload lists each pod under its controller, and under that one's: a Deployment has its pods through ReplicaSets, and a CronJob through Jobs.
func (s Selection) byWorkload(ctx context.Context, api client.Client) (map[types.UID][]corev1.Pod, error) {
	pods, err := s.list(ctx, api)
	found, above := map[types.UID][]corev1.Pod{}, map[types.UID]*metav1.OwnerReference{}
	for _, pod := range pods {
		owner := metav1.GetControllerOfNoCopy(&pod)
		if owner == nil {
			continue
		} else if _, known := above[owner.UID]; !known {
			between, err := metadataOf(ctx, api, schema.FromAPIVersionAndKind(owner.APIVersion, owner.Kind), pod.Namespace, owner.Name)
			if client.IgnoreNotFound(err) != nil && !apierrors.IsForbidden(err) && !meta.IsNoMatchError(err) {
				return nil, err
			}
			above[owner.UID] = metav1.GetControllerOf(between)
		}
		if found[owner.UID] = append(found[owner.UID], pod); above[owner.UID] != nil {
			found[above[owner.UID].UID] = append(found[above[owner.UID].UID], pod)
		}
	}
	return found, err
}

func metadataOf(ctx context.Context, api client.Reader, kind schema.GroupVersionKind, namespace, name string) (*metav1.PartialObjectMetadata, error) {
	object := &metav1.PartialObjectMetadata{}
	object.SetGroupVersionKind(kind)
	return object, api.Get(ctx, client.ObjectKey{Namespace: namespace, Name: name}, object)
}

// findPod says where a pod is now that has moved. Someone who may move pods but not read them gets only its name.
func findPod(ctx context.Context, api client.Reader, namespace, argument string) (pod corev1.Pod, err error) {
	name, err := podName(argument)
	if err != nil {
		return pod, err
	}
	if err = api.Get(ctx, client.ObjectKey{Namespace: namespace, Name: name}, &pod); apierrors.IsForbidden(err) {
		return corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: name}}, nil
	} else if client.IgnoreNotFound(err) != nil || err == nil && pod.DeletionTimestamp == nil {
		return pod, err
	}
	all, _ := Migrations(ctx, api, namespace)
	if last := v1alpha1.Departure(all, name); last != nil {
		return pod, errors.New(last.Whereabouts(name).Message)
	}
	return pod, orBadInput(err)
}

// orBadInput is for an error about something that the user has named.
func orBadInput(err error) error {
	if apierrors.IsNotFound(err) {
		return BadInput{err}
	}
	return err
}
