package workload

import (
	"context"
	"errors"
	"fmt"
	"net"
	"time"

	"github.com/go-logr/logr"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/client"
	ctrllog "sigs.k8s.io/controller-runtime/pkg/log"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/hack/lab/cluster"
)

// PodName is the name of the Redis pod until it moves, and of its Service.
const PodName = "redis"

// Route is where Redis starts, where it is moved to, and where its client runs.
type Route struct {
	Source, Target, Client *cluster.Machine
}

// RouteIn gives each role a node of its own.
func RouteIn(lab *cluster.Lab) Route {
	return Route{Source: lab.Nodes[0], Target: lab.Nodes[1], Client: lab.Nodes[2]}
}

// Pod is a Redis pod on the Drover runtime behind a ClusterIP Service, in a namespace of its own.
type Pod struct {
	API       client.Client
	Namespace string
	// Redis dials the Service from the client's node.
	Redis Redis
}

// StartPod creates the pod on the source node, from an image that runs Redis. The caller must Remove it.
func StartPod(ctx context.Context, lab *cluster.Lab, image string, args ...string) (*Pod, error) {
	return StartPodWith(ctx, lab, image, func(spec *corev1.PodSpec) { spec.Containers[0].Args = args })
}

// StartPodWith is like StartPod, and lets edit change the pod just before it is created.
func StartPodWith(ctx context.Context, lab *cluster.Lab, image string, edit func(*corev1.PodSpec)) (*Pod, error) {
	pod, err := NewSpace(ctx, lab, "redis-")
	if err != nil {
		return nil, err
	}
	if err := pod.create(ctx, RouteIn(lab), image, edit); err != nil {
		return nil, errors.Join(fmt.Errorf("start the Redis pod: %w", err), pod.Remove(ctx))
	}
	return pod, nil
}

// NewSpace makes only the namespace, for other pods than Redis. The caller must Remove it.
func NewSpace(ctx context.Context, lab *cluster.Lab, prefix string) (*Pod, error) {
	api, err := newClient(lab)
	if err != nil {
		return nil, err
	}
	namespace := &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{GenerateName: prefix}}
	if err := api.Create(ctx, namespace); err != nil {
		return nil, err
	}
	// Pods are refused until their ServiceAccount exists.
	account := &corev1.ServiceAccount{ObjectMeta: metav1.ObjectMeta{Namespace: namespace.Name, Name: "default"}}
	if err := client.IgnoreAlreadyExists(api.Create(ctx, account)); err != nil {
		return nil, err
	}
	return &Pod{API: api, Namespace: namespace.Name}, nil
}

func (p *Pod) create(ctx context.Context, route Route, image string, edit func(*corev1.PodSpec)) error {
	meta := metav1.ObjectMeta{Namespace: p.Namespace, Name: PodName, Labels: map[string]string{"app": PodName}}
	port := intstr.Parse(Port)
	service := &corev1.Service{
		ObjectMeta: *meta.DeepCopy(),
		Spec:       corev1.ServiceSpec{Selector: meta.Labels, Ports: []corev1.ServicePort{{Port: port.IntVal}}},
	}
	if err := p.API.Create(ctx, service); err != nil {
		return err
	}
	p.Redis = func(ctx context.Context) (net.Conn, error) {
		return route.Client.DialContext(ctx, "tcp", net.JoinHostPort(service.Spec.ClusterIP, Port))
	}
	pod := &corev1.Pod{
		ObjectMeta: meta,
		Spec: corev1.PodSpec{
			NodeName:         route.Source.Name,
			RuntimeClassName: ptr.To("drover"),
			Containers:       []corev1.Container{{Name: PodName, Image: image}},
		},
	}
	edit(&pod.Spec)
	return errors.Join(p.createClaims(ctx, pod.Spec.Volumes), p.API.Create(ctx, pod))
}

// createClaims makes a small single-node disk for each.
func (p *Pod) createClaims(ctx context.Context, volumes []corev1.Volume) (err error) {
	for _, volume := range volumes {
		if source := volume.PersistentVolumeClaim; source != nil {
			err = errors.Join(err, p.API.Create(ctx, &corev1.PersistentVolumeClaim{
				ObjectMeta: metav1.ObjectMeta{Namespace: p.Namespace, Name: source.ClaimName},
				Spec: corev1.PersistentVolumeClaimSpec{
					AccessModes: []corev1.PersistentVolumeAccessMode{corev1.ReadWriteOnce},
					Resources:   corev1.VolumeResourceRequirements{Requests: corev1.ResourceList{corev1.ResourceStorage: resource.MustParse("32Mi")}},
				},
			}))
		}
	}
	return err
}

// Remove deletes the namespace and waits until its pods have ended, even if ctx has.
func (p *Pod) Remove(ctx context.Context) error {
	ctx = context.WithoutCancel(ctx)
	err := errors.Join(
		p.API.Delete(ctx, &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: p.Namespace}}),
		// The namespace controller would take five seconds to begin.
		p.API.DeleteAllOf(ctx, &corev1.Pod{}, client.InNamespace(p.Namespace)),
	)
	if err == nil {
		err = wait.PollUntilContextTimeout(ctx, 200*time.Millisecond, time.Minute, true, func(ctx context.Context) (bool, error) {
			var pods corev1.PodList
			err := p.API.List(ctx, &pods, client.InNamespace(p.Namespace))
			return len(pods.Items) == 0, err
		})
	}
	if err != nil {
		return fmt.Errorf("remove the namespace %s: %w", p.Namespace, err)
	}
	return nil
}

func newClient(lab *cluster.Lab) (client.Client, error) {
	ctrllog.SetLogger(logr.Discard())
	config, err := lab.RESTConfig()
	if err != nil {
		return nil, err
	}
	scheme := runtime.NewScheme()
	if err := errors.Join(corev1.AddToScheme(scheme), appsv1.AddToScheme(scheme), v1alpha1.AddToScheme(scheme)); err != nil {
		return nil, err
	}
	return client.New(config, client.Options{Scheme: scheme})
}
